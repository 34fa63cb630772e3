// What the options keep for a whole process, whether or not it has the device open.
#pragma once

#include "check/power.hpp"
#include "check/reporter.hpp"
#include "check/triggers.hpp"

namespace hv::check {

class Process {
 public:
  // Made at the first verb of a process or of a forked child. Null if no option wants it.
  static Process* get();
  // Never makes it.
  static Process* peek();
  static void forget_parent();

  const Options options;
  const uint64_t chaos_seed;
  CollectorClient collector{options};
  Reporter reporter{options, collector};
  Triggers triggers;
  UndoLog undo_log;
  os::Relaxed<bool> device_dead;
  // These number the streams of chaos's choices.
  std::atomic<uint64_t> qps_made = 0;
  std::atomic<uint64_t> cqs_made = 0;

 private:
  explicit Process(Options chosen);
};

}  // namespace hv::check
