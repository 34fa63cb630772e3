// What a library has to know and do about the application's threads.
#pragma once

#include <pthread.h>

#include <csignal>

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

// Waits a little longer each time: first by spinning, then by yielding, then by sleeping.
class Backoff {
 public:
  void pause();
  [[nodiscard]] bool spinning() const { return pauses_ < kSpins; }

 private:
  static constexpr unsigned kSpins = 200;
  unsigned pauses_ = 0;
};

}  // namespace hv::os
