// A finding, as it travels from a program to the collector that shows it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "os/fd.hpp"

namespace hv::check {

// The collector's program, which lies beside the libraries.
constexpr const char* kCollectorName = "hostverbs-check";
// Holds the name of the socket on which the collector of `hostverbs run` listens.
constexpr const char* kCollectorVariable = "HOSTVERBS_COLLECTOR";
// Holds the name of the test that a command is, for its findings.
constexpr const char* kTestVariable = "HOSTVERBS_TEST";
// The exit status of a command that succeeded, but in which the checker found errors.
constexpr int kErrorStatus = 66;

// A collector listens on an abstract name, which works in a chroot, and on this path, which works
// in another network namespace. In a cluster the name is a path already.
inline std::string collector_path(const std::string& name) { return "/tmp/" + name; }
// Empty unless `name` is that of a collector of our own user. It may be null.
os::Fd connect_to_collector(const char* name);

// Ends a frame in a stack's text. A resolved path may hold any one character, but never these two.
constexpr std::string_view kFrameEnd = "//";

// A line of a finding about one object or call, and the stack that goes with it.
struct Detail {
  std::string label;
  std::string text;
  std::string action;  // What happened at `stack`, such as "posted".
  std::string stack;   // For each frame: its offset in hexadecimal, a space, its file, kFrameEnd.
};

// A process's first message is a greeting: a Finding with no rule and no slot. A later one like
// that has a link's change in its `message`, for the trace. Every message comes with the descriptor
// of the process's Tally.
struct Finding {
  static constexpr size_t kLongest = 1 << 17;

  [[nodiscard]] std::string encode() const;
  static std::optional<Finding> decode(std::string_view bytes);

  std::string message;
  std::vector<Detail> details;  // The first one's stack is where the finding was made.
  std::string rule;
  std::string level;
  std::string reason;    // Empty unless the device refused or failed something.
  std::string identity;  // The same for repeats, also in other processes.
  std::string pid;
  std::string process;
  std::string host;     // Empty outside a cluster.
  std::string command;  // The process's command line.
  std::string test;     // The name that the environment gives the running test, if any.
  std::string time;     // os::ticks().
  std::string routine;  // Not empty for a note that is shown only if the run goes wrong.
  std::string slot;     // In Tally::repeats.
};

}  // namespace hv::check
