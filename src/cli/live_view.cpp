#include "live_view.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <chrono>
#include <functional>
#include <map>
#include <thread>

#include "check/names.hpp"
#include "failure.hpp"
#include "json.hpp"
#include "snapshot.hpp"
#include "table.hpp"

namespace hv::cli {
namespace {

using Lines = std::vector<std::string>;

// The last columns of `ps` are totals of bytes, in whose place `top` shows rates.
constexpr size_t kByteColumns = 4;

Json json_of(const QpSnapshot& qp) {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  return {
      {"qpn", qp.number},
      {"device", qp.device},
      {"type", qp.type},
      {"state", qp.state},
      {"peer", qp.peer_qpn ? Json{{"address", qp.peer_address}, {"qpn", *qp.peer_qpn}} : Json()},
      {"link", or_null(qp.link)},
      {"memory", or_null(qp.memory)},
      {"send_queue",
       {{"used", qp.sends.used}, {"depth", qp.sends.depth}, {"unsignaled", qp.unsignaled}}},
      {"receive_queue",
       {{"used", qp.receives.used}, {"depth", qp.receives.depth}, {"shared", qp.srq != 0}}},
      {"sent_bytes", qp.sent_bytes},
      {"received_bytes", qp.received_bytes},
      {"peer_written_bytes", qp.peer_written_bytes},
      {"peer_read_bytes", qp.peer_read_bytes},
      {"retries", qp.retries},
      {"rnr_retries", qp.rnr_retries},
      {"drops", qp.drops},
      {"errors", qp.errors}};
}

Json json_of(const ProcessSnapshot& process) {
  Json object{
      {"pid", process.pid},
      {"name", process.name},
      {"host", process.host.empty() ? Json() : Json(process.host)},
      {"run", process.run == 0 ? Json() : Json(process.run)},
      {"stopped", process.stopped},
      {"memory", std::array{"map", "copy", "share"}.at(static_cast<size_t>(process.memory) % 3)}};
  for (const auto& [name, count] : process.packets) object["packets"][name] = count;
  Json& qps = object["qps"] = Json::array();
  for (const QpSnapshot& qp : process.qps) qps.push_back(json_of(qp));
  return object;
}

// A count in a narrow column, such as "999", "1.2k" or "34.0M".
std::string rounded(double number) {
  if (number < 1000) return os::format("{:.0f}", number);
  const char* prefix = "kMGTPE";
  while ((number /= 1000) >= 999.95 && prefix[1] != '\0') ++prefix;
  return os::format("{:.1f}{}", number, *prefix);
}

Row row_of(const QpSnapshot& qp) {
  const auto or_dash = [](const std::string& text) { return text.empty() ? "-" : text; };
  Row row{os::format("{:#x}", qp.number),
          check::printable(qp.device),
          qp.type,
          qp.state,
          qp.peer_qpn ? os::format("{:#x}@{}", *qp.peer_qpn, qp.peer_address) : "-",
          or_dash(qp.link),
          or_dash(qp.memory),
          os::format("{}/{}", qp.sends.used, qp.sends.depth),
          std::to_string(qp.unsignaled),
          os::format("{}{}/{}", qp.srq != 0 ? "srq:" : "", qp.receives.used, qp.receives.depth)};
  for (const uint64_t count : {qp.retries, qp.rnr_retries, qp.drops, qp.errors, qp.sent_bytes,
                               qp.received_bytes, qp.peer_written_bytes, qp.peer_read_bytes}) {
    row.push_back(rounded(static_cast<double>(count)));
  }
  return row;
}

Row titles() {
  return {"QP", "DEVICE", "TYPE", "STATE", "PEER",   "LINK", "MEMORY",   "SQ",      "UNSIG",
          "RQ", "RETRY",  "RNR",  "DROPS", "ERRORS", "SENT", "RECEIVED", "WRITTEN", "READ"};
}

void add_table(Lines& lines, const std::vector<Row>& rows) {
  for (const std::string& line : aligned(rows)) lines.push_back("  " + line);
}

std::string heading_of(const ProcessSnapshot& process) {
  std::string heading =
      os::format("process {} ({}){}: {}{}", process.pid, check::printable(process.name),
                 process.host.empty() ? "" : " on " + check::printable(process.host),
                 process.stopped ? "stopped, " : "", check::counted(process.qps.size(), "QP"));
  const char* lead = "; packets ";
  for (const auto& [name, count] : process.packets) {
    if (count > 0) heading += os::format("{}{} {}", std::exchange(lead, ", "), name, count);
  }
  return heading;
}

Lines describe(const std::vector<ProcessSnapshot>& processes, const Row& columns,
               const std::function<Row(pid_t, const QpSnapshot&)>& make_row) {
  if (processes.empty()) return {"no process of yours has the device open"};
  Lines lines;
  for (const ProcessSnapshot& process : processes) {
    lines.push_back(heading_of(process));
    std::vector<Row> rows{columns};
    for (const QpSnapshot& qp : process.qps) rows.push_back(make_row(process.pid, qp));
    if (!process.qps.empty()) add_table(lines, rows);
  }
  return lines;
}

// Prints one view of `top`. On a terminal it replaces the last, and is cut to the window's height.
void show_view(Lines lines) {
  if (winsize window{}; ioctl(STDOUT_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_row > 2) {
    std::cout << "\033[H\033[J";
    if (const size_t room = window.ws_row - 2; lines.size() > room + 1) {
      lines[room] =
          os::format("and {} more lines, which `hostverbs ps` shows", lines.size() - room);
      lines.resize(room + 1);
    }
  } else {
    lines.emplace_back();
  }
  std::cout << os::format("{}\n", fmt::join(lines, "\n"));
  flush_output();
}

// Every QP's counters at one moment, from which the next view computes its rates.
class Baseline {
 public:
  explicit Baseline(const std::vector<ProcessSnapshot>& processes) {
    for (const ProcessSnapshot& process : processes) {
      for (const QpSnapshot& qp : process.qps) qps_[{process.pid, qp.number}] = qp;
    }
  }

  [[nodiscard]] Row row_with_rates(pid_t pid, const QpSnapshot& qp, const Baseline& later) const {
    const auto found = qps_.find({pid, qp.number});
    const QpSnapshot old = found == qps_.end() ? QpSnapshot{} : found->second;
    const std::chrono::duration<double> passed = later.taken_ - taken_;
    const auto rate = [&](uint64_t before, uint64_t now) {
      // A counter that has gone down was reset, or belongs to a new QP with the same number.
      return rounded(static_cast<double>(now >= before ? now - before : now) / passed.count());
    };
    Row row = row_of(qp);
    row.resize(row.size() - kByteColumns);
    row.insert(row.end(),
               {rate(old.sent_bytes, qp.sent_bytes), rate(old.received_bytes, qp.received_bytes),
                rate(old.peer_written_bytes, qp.peer_written_bytes),
                rate(old.peer_read_bytes, qp.peer_read_bytes), rate(old.requests, qp.requests)});
    return row;
  }

 private:
  std::map<std::pair<pid_t, uint32_t>, QpSnapshot> qps_;
  std::chrono::steady_clock::time_point taken_ = std::chrono::steady_clock::now();
};

}  // namespace

void show_processes(std::optional<pid_t> run, bool json) {
  const std::vector<ProcessSnapshot> processes = snapshot_processes(run);
  if (json) {
    Json all = Json::array();
    for (const ProcessSnapshot& process : processes) all.push_back(json_of(process));
    std::cout << json_line(all);
    return;
  }
  const Lines lines =
      describe(processes, titles(), [](pid_t, const QpSnapshot& qp) { return row_of(qp); });
  std::cout << os::format("{}\n", fmt::join(lines, "\n"));
}

void watch_processes(std::optional<pid_t> run, double interval_seconds,
                     std::optional<uint64_t> count) {
  Row columns = titles();
  columns.resize(columns.size() - kByteColumns);
  columns.insert(columns.end(), {"SENT/s", "RECEIVED/s", "WRITTEN/s", "READ/s", "REQUESTS/s"});
  Baseline before(snapshot_processes(run));
  for (uint64_t shown = 0; shown != count; ++shown) {
    std::this_thread::sleep_for(std::chrono::duration<double>(interval_seconds));
    const std::vector<ProcessSnapshot> processes = snapshot_processes(run);
    Baseline now(processes);
    show_view(describe(processes, columns, [&](pid_t pid, const QpSnapshot& qp) {
      return before.row_with_rates(pid, qp, now);
    }));
    before = std::move(now);
  }
}

}  // namespace hv::cli
