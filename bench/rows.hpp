// A line of rows.txt, and how its work, memory and peer are named in a table.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <istream>
#include <string>

namespace bench {

inline std::string rest_of_line(std::istream& fields) {
  std::string rest;
  if (fields && !fields.eof() && !(fields >> std::ws).eof()) std::getline(fields, rest);
  return rest;
}

struct Row {
  std::string name;
  std::string setting;  // Also the side of our runs, in the samples.
  std::string program;
  size_t bytes = 0;
  std::string peer;
  double target = NAN;
  std::string floor;
  std::string options;

  void read(std::istream& fields) {
    std::string iterations;
    std::string limit;
    fields >> name >> setting >> program >> bytes >> iterations >> peer >> limit >> floor;
    if (fields && limit != "-") target = std::stod(limit);
    options = rest_of_line(fields);
  }

  [[nodiscard]] bool is_perftest() const { return program.starts_with("ib_"); }
  [[nodiscard]] bool peer_is_ucx() const { return peer != "writev" && peer != "pipe"; }

  [[nodiscard]] std::string work() const {
    if (is_perftest()) {
      return fmt::format("`{} -s {}{}{}`", program, bytes, options.empty() ? "" : " ", options);
    }
    return fmt::format("Ping-pong of {} B, {}{}", bytes,
                       program == "sleep" ? "asleep on a channel" : "polling",
                       options == "1" ? "" : fmt::format(", {} pairs", options));
  }

  // perftest allocates with memalign, which --memory=share makes shareable. malloc is not affected.
  [[nodiscard]] std::string memory() const {
    const bool shareable = setting == "share";
    const char* kind = !is_perftest() ? "`malloc`" : shareable ? "shareable" : "private";
    const char* option = shareable           ? "`--memory=share`"
                         : setting == "wire" ? "`--wire`"
                                             : "default";
    return fmt::format("{}, {}", kind, option);
  }

  [[nodiscard]] std::string peer_name() const {
    if (peer_is_ucx()) return fmt::format("UCX `{}`", peer);
    return peer == "pipe" ? "a pipe" : "`process_vm_writev`";
  }
};

}  // namespace bench
