// What a library has to know and do about the application's threads.
#pragma once

#include <pthread.h>

#include <csignal>

#include "os/clock.hpp"

namespace hv::os {

// Keeps pthread_cancel from unwinding through a lock or a half-made object.
class NoCancel {
 public:
  NoCancel() { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before_); }
  ~NoCancel() { pthread_setcancelstate(before_, nullptr); }
  NoCancel(const NoCancel&) = delete;
  NoCancel& operator=(const NoCancel&) = delete;

 private:
  int before_ = 0;
};

// Blocks all signals while it lives, so that a thread started meanwhile never takes the program's.
class NoSignals {
 public:
  NoSignals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before_);
  }
  ~NoSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }
  NoSignals(const NoSignals&) = delete;
  NoSignals& operator=(const NoSignals&) = delete;

 private:
  sigset_t before_{};
};

// The processor's pause hint, for one turn of a loop that spins.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Spins until `done()`, for about `limit` at most. A short wait never reads the clock.
template <class Done>
bool spin_until(Done done, Duration limit) {
  Instant end = kNever;
  for (unsigned turn = 1; !done(); ++turn, relax()) {
    if (turn % 16 != 0) continue;
    const Instant now = Clock::now();
    if (now >= end) return false;
    if (end == kNever) end = now + limit;
  }
  return true;
}

// Waits a little longer each time: first by spinning, then by yielding, then by sleeping.
class Backoff {
 public:
  void pause();
  [[nodiscard]] bool spinning() const { return pauses_ < kSpins; }
  [[nodiscard]] bool sleeping() const { return pauses_ >= kSpins + kYields; }

 private:
  static constexpr unsigned kSpins = 200;
  static constexpr unsigned kYields = 20;
  unsigned pauses_ = 0;
};

}  // namespace hv::os
