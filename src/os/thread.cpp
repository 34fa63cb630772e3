#include "os/thread.hpp"

#include <sched.h>

#include <algorithm>
#include <ctime>

namespace hv::os {

[[gnu::noinline]] void Backoff::pause() {
  constexpr unsigned kDoublings = 9;
  if (spinning()) {
    relax();
  } else if (!sleeping()) {
    sched_yield();
  } else {
    const NoCancel no_cancel;
    const timespec nap{0, 10'000L << (pauses_ - kSpins - kYields)};
    nanosleep(&nap, nullptr);
  }
  pauses_ = std::min(pauses_ + 1, kSpins + kYields + kDoublings);
}

}  // namespace hv::os
