#include "os/thread.hpp"

#include <sched.h>

#include <algorithm>
#include <ctime>

namespace hv::os {

[[gnu::noinline]] void Backoff::pause() {
  constexpr unsigned kYields = 20;
  constexpr unsigned kDoublings = 9;
  if (spinning()) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  } else if (pauses_ < kSpins + kYields) {
    sched_yield();
  } else {
    const NoCancel no_cancel;
    const timespec nap{0, 10'000L << (pauses_ - kSpins - kYields)};
    nanosleep(&nap, nullptr);
  }
  pauses_ = std::min(pauses_ + 1, kSpins + kYields + kDoublings);
}

}  // namespace hv::os
