// A process's connection to the collector, the program that shows findings and writes the trace.
#pragma once

#include <list>
#include <mutex>

#include "check/finding.hpp"
#include "check/options.hpp"
#include "check/post_mortem.hpp"
#include "check/tally.hpp"
#include "check/trace_record.hpp"
#include "os/fd.hpp"
#include "os/mapping.hpp"

namespace hv::check {

// Thread-safe, and its callers may hold any lock. `mutex_` guards the socket and the memfd.
class CollectorClient {
 public:
  // Does nothing unless the options ask for a collector.
  explicit CollectorClient(const Options& options);

  // Counts the process among those that opened a device.
  void note_open_device();
  // Adds what identifies the process, and sends the finding. Keeps errno.
  void send(Finding finding);
  // For --trace. It fills in the time, and takes no lock.
  void record(TraceRecord record);

  // Acquire: the mapping behind the pointer. Pairs with make_tally().
  Tally& tally() { return *tally_.load(std::memory_order_acquire); }

  // At exit. If the process started its own collector, waits for that to end, and returns whether
  // it showed an error.
  bool finish(int exit_status);

  PostMortemWriter post_mortem;

 private:
  void connect();
  void make_tally();
  bool deliver(const Finding& finding);
  void start_collector();

  const Options& options_;
  std::mutex mutex_;
  os::Fd socket_;
  bool own_collector_ = false;
  bool has_opened_device_ = false;
  os::Fd tally_fd_;
  std::list<os::Mapping> mappings_;  // Earlier tallies stay mapped, as a thread may be using one.
  Tally unshared_;                   // Counts go here if no memfd could be made.
  std::atomic<Tally*> tally_ = &unshared_;
};

// Adds what identifies this process to a finding.
Finding from_this_process(Finding finding = {});
std::string process_name(pid_t pid);

}  // namespace hv::check
