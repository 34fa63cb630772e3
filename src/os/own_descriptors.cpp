#include "os/own_descriptors.hpp"

#include <linux/close_range.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <new>

#include "os/in_library.hpp"
#include "os/thread.hpp"

namespace hv::os {

void with_own_descriptors(std::function<void()> work) {
  const auto run = [](void* argument) -> void* {
    const InLibrary in_library;  // The thread that waits may hold locks.
    // The first call (Linux 5.9) spares copying a large table, and containers allow it. The
    // standard streams stay, so that no message can land in a file that takes their number.
    if (syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, CLOSE_RANGE_UNSHARE) == 0 ||
        unshare(CLONE_FILES) == 0) {
      try {
        (*static_cast<std::function<void()>*>(argument))();
      } catch (const std::bad_alloc&) {
        // The caller finds the work undone.
      }
    }
    return nullptr;
  };
  pthread_t thread{};
  {
    const NoSignals inherited_by_the_thread;
    if (pthread_create(&thread, nullptr, run, &work) != 0) return;
  }
  const NoCancel no_cancel;
  pthread_join(thread, nullptr);
}

}  // namespace hv::os
