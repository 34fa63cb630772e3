#include "check/process.hpp"

#include <cstdio>

namespace hv::check {
namespace {

// The lazy creation of the Process. No destructor runs, since at exit other threads may be in
// verbs.
struct Making {
  std::mutex mutex;
  std::atomic<bool> done = false;
  Process* process = nullptr;
} making;
// A forked child abandons its parent's Process, whose locks may be held. This list keeps that
// object reachable for leak checkers.
std::vector<Process*>* all_processes = nullptr;

void end_checking(int status, void*) {
  Process* process = Process::peek();
  // glibc lets an exit handler call exit again, and then runs the handlers that remain.
  if (process && process->collector.finish(status) && status == 0) std::exit(kErrorStatus);
}

}  // namespace

Process::Process(Options chosen)
    : options(std::move(chosen)),
      chaos_seed(options.chaos_seed ? *options.chaos_seed
                 : options.chaos    ? random_seed()
                                    : 1),
      triggers(options.faults, options.faults.seed.value_or(chaos_seed)) {
  if (options.chaos && !options.chaos_seed) std::fputs(seed_message(chaos_seed).c_str(), stderr);
}

Process* Process::peek() {
  // Acquire: the Process is complete once `done` is set. Pairs with the release in get().
  return making.done.load(std::memory_order_acquire) ? making.process : nullptr;
}

Process* Process::get() {
  // Acquire: as in peek(). The second load is ordered by the mutex.
  if (making.done.load(std::memory_order_acquire)) return making.process;
  const std::lock_guard held(making.mutex);
  if (making.done.load(std::memory_order_relaxed)) return making.process;
  try {
    if (Options options(Settings::from_environment()); options.any()) {
      if (!all_processes) {
        all_processes = new std::vector<Process*>;
        on_exit(end_checking, nullptr);
      }
      making.process = all_processes->emplace_back(new Process(std::move(options)));
    }
  } catch (const BadSetting&) {
    return nullptr;  // ibv_open_device reports the bad setting.
  }
  making.done.store(true, std::memory_order_release);
  return making.process;
}

void Process::forget_parent() { std::construct_at(&making); }

}  // namespace hv::check
