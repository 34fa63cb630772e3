// The state that the checker, the trace, chaos and faults keep for a whole process, whether or not
// it has a device open.
#pragma once

#include "check/power.hpp"
#include "check/reporter.hpp"
#include "check/triggers.hpp"

namespace hv::check {

// Never destroyed. Each member is constant, or does its own locking.
class Process {
 public:
  // Makes the object at the first verb of a process or of a forked child. Null if no option needs
  // it.
  static Process* get();
  // As get(), but null if the object has not been made yet.
  static Process* peek();
  // In a forked child, so that its next verb makes an object of its own.
  static void forget_parent();

  const Options options;
  const uint64_t chaos_seed;
  CollectorClient collector{options};
  Reporter reporter{options, collector};
  Triggers triggers;
  UndoLog undo_log;
  os::Relaxed<bool> device_dead;
  // Chaos seeds each QP's and CQ's choices with that object's place in these counts.
  std::atomic<uint64_t> qps_made = 0;
  std::atomic<uint64_t> cqs_made = 0;

 private:
  explicit Process(Options chosen);
};

}  // namespace hv::check
