// What --trace has gathered from the processes of a run: their latest records, and their findings.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "check/finding.hpp"
#include "check/trace_record.hpp"
#include "os/fd.hpp"

namespace hv::cli {

class Trace {
 public:
  struct Event : check::TraceRecord {
    pid_t pid;
  };
  // An event that came as text: a finding that was shown, or a link's change.
  struct Remark {
    pid_t pid;
    uint64_t time;
    const char* track;
    const char* category;
    std::string title;
    std::string message;
  };
  struct ProcessName {
    std::string name;
    std::string command;
  };

  void name_process(pid_t pid, const std::string& name, const std::string& command);
  void add_finding(pid_t pid, const check::Finding& finding);
  void add_link_change(pid_t pid, const check::Finding& change);
  // Takes the records after `from`, up to `to`, from the ring in a process's tally.
  void read(pid_t pid, const os::Fd& tally, uint64_t from, uint64_t to);

  // In the order of time, and at most check::kMaxTraceRecords.
  const std::vector<Event>& latest_events();
  // How many records were made, including those that latest_events() no longer has.
  [[nodiscard]] uint64_t recorded() const { return recorded_; }
  [[nodiscard]] const std::deque<Remark>& remarks() const { return remarks_; }
  [[nodiscard]] const std::map<pid_t, ProcessName>& processes() const { return processes_; }

 private:
  void add(Remark remark);

  std::vector<Event> events_;
  uint64_t recorded_ = 0;
  std::deque<Remark> remarks_;
  std::map<pid_t, ProcessName> processes_;
};

}  // namespace hv::cli
