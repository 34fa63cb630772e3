// Takes findings, counts and trace records from the processes of a run.
#pragma once

#include <chrono>
#include <list>

#include "check/options.hpp"
#include "check/tally.hpp"
#include "log.hpp"
#include "post_mortems.hpp"
#include "trace.hpp"

namespace hv::cli {

// How the processes that a collector serves have ended.
struct Ending {
  bool failed = false;
  bool lives_on = false;             // Some are still running, so more may come.
  bool expects_device = false;       // A run in which none opened a device is a finding.
  std::vector<std::string> remarks;  // For the summary.
};

class Collector {
 public:
  // `settings` name the report and the trace.
  Collector(const Settings& settings, Suppressions suppressions);

  void listen_on(os::Fd listener) { listeners_.push_back(std::move(listener)); }
  void add(os::Fd socket);

  // Waits until a process sends something, one of `others` can be read, or `timeout` has passed,
  // and takes in what was sent. A negative timeout is none.
  void collect(std::initializer_list<int> others = {},
               std::chrono::milliseconds timeout = std::chrono::milliseconds(-1));
  [[nodiscard]] bool has_sources() const { return !sources_.empty(); }
  // Takes in what has been sent. A process that sends later gets an error, and starts a collector
  // of its own.
  void stop_listening();

  // Shows the summary and writes the trace, as far as the run has got.
  void conclude(const Ending& ending);

  [[nodiscard]] const Log& log() const { return log_; }
  [[nodiscard]] const check::Usage& usage() const { return usage_; }
  [[nodiscard]] bool all_exited_well() const { return all_exited_well_; }
  [[nodiscard]] bool wrote_all_files() const { return log_.report_is_whole() && trace_is_whole_; }

 private:
  // One process's connection.
  struct Source {
    os::Fd socket;
    pid_t pid;  // In our pid namespace.
    os::Fd tally;
    check::Tally counted;                  // What has been taken from the tally so far.
    std::map<size_t, Log::Total*> totals;  // By the findings' slots in the tally.
  };

  void accept_all();
  void read_all();
  bool read_from(Source& source);
  void take(Source& source, const check::Finding& finding);
  void read_tally(Source& source);
  void report_unused_device();

  const check::Options options_;
  const std::string trace_path_;
  Log log_;
  check::Usage usage_;
  PostMortems post_mortems_;
  bool all_exited_well_ = true;
  Trace trace_;
  bool trace_is_whole_ = true;
  std::vector<os::Fd> listeners_;
  bool out_of_descriptors_ = false;
  std::list<Source> sources_;
  std::string buffer_ = std::string(check::Finding::kLongest, '\0');
};

}  // namespace hv::cli
