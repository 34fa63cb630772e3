// Keeps a requester alive when a page of an import cannot be had, because the file was truncated or
// its file system is full. The kernel then raises SIGBUS, and our handler ends that access.
//
// The handler passes every other SIGBUS on to the program's action. The shim reports the calls that
// change that action, or a thread's mask.
#pragma once

#include <atomic>
#include <csetjmp>
#include <csignal>

#include "os/mapping.hpp"

namespace hv::mr {

// The SIGBUS handler, and the accesses that it guards. Its state is per thread, except for the
// signal's actions, which BusGuard::Actions locks.
class BusGuard {
 public:
  // After prepare() the shim may call change_action(). It must come well before install().
  static void prepare();
  static void install();

  // False if the calling thread blocks SIGBUS, so that a fault would end the process; or if a call
  // that the shim has not seen has replaced the handler.
  static bool covers_this_thread() { return known_to_cover_ || ask_the_kernel(); }

  // Calls `access`, and returns false if a fault in `pages` has cut it short. `access` must have no
  // local with a destructor, since the handler leaves it by siglongjmp.
  template <class Access>
  [[gnu::noinline]] static bool run(os::Range pages, Access access) {
    Attempt attempt(pages);
    if (sigsetjmp(attempt.back, 0) != 0) return false;
    access();
    return true;
  }

  // Call this before the thread blocks SIGBUS.
  static void forget_this_thread() { known_to_cover_ = false; }
  // change_action() takes the place of sigaction(SIGBUS), which is `next`. It records the program's
  // action, while the kernel keeps our handler.
  using Sigaction = int(int, const struct sigaction*, struct sigaction*) noexcept;
  static int change_action(Sigaction* next, const struct sigaction* wanted,
                           struct sigaction* before);

 private:
  // One guarded access, on the stack of its thread.
  struct Attempt {
    // The fences keep the access between these stores, as this thread's handler sees them.
    explicit Attempt(os::Range guarded) : pages(guarded) {
      attempt_ = this;
      std::atomic_signal_fence(std::memory_order_seq_cst);
    }
    ~Attempt() {
      std::atomic_signal_fence(std::memory_order_seq_cst);
      attempt_ = nullptr;
    }
    Attempt(const Attempt&) = delete;
    Attempt& operator=(const Attempt&) = delete;

    os::Range pages;
    sigjmp_buf back;
  };
  class Actions;

  static bool ask_the_kernel();
  static void handle(int signal, siginfo_t* info, void* context);

  // Any other TLS model reaches these two variables through __tls_get_addr, which a signal's
  // handler may not call.
  [[gnu::tls_model("initial-exec")]] static inline thread_local bool known_to_cover_ = false;
  [[gnu::tls_model("initial-exec")]] static inline thread_local Attempt* attempt_ = nullptr;
};

}  // namespace hv::mr
