#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "os/thread.hpp"

namespace hv::os {

// The library's only unasked output: one line, when its environment keeps it from working.
inline void complain(const char* what, const char* why) {
  static std::atomic_flag said;
  if (said.test_and_set(std::memory_order_relaxed)) return;
  const NoCancel no_cancel;
  dprintf(STDERR_FILENO, "hostverbs: %s: %s\n", what, why);
}

}  // namespace hv::os
