// Keeps a requester alive when a page of an import cannot be had, because the file was truncated or
// its file system is full. The kernel then raises SIGBUS.
#pragma once

#include <csignal>

#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

// While it lives, a SIGBUS in `pages` sets `broken` and puts anonymous memory in their place, where
// the access goes on. All of them are replaced, so that no later access has an effect either, and a
// caller that finds `broken` set may try another way.
//
// The first guard installs the handler, which passes every other SIGBUS on to the program's action.
// The shim reports the calls that change that action, or a thread's mask.
class BusGuard {
 public:
  BusGuard(os::Range pages, os::Relaxed<bool>& broken);
  ~BusGuard();
  BusGuard(const BusGuard&) = delete;
  BusGuard& operator=(const BusGuard&) = delete;

  // False if the calling thread blocks SIGBUS, so that a fault would end the process; or if a call
  // that the shim has not seen has replaced the handler.
  static bool covers_this_thread() { return known_to_cover_ || ask_the_kernel(); }

  // Before a thread blocks SIGBUS.
  static void forget_this_thread() { known_to_cover_ = false; }
  // In place of `next`, which is sigaction: the program has its action for SIGBUS, and the kernel
  // keeps ours.
  using Sigaction = int(int, const struct sigaction*, struct sigaction*) noexcept;
  static int change_action(Sigaction* next, const struct sigaction* wanted,
                           struct sigaction* before);

 private:
  class List;

  static bool ask_the_kernel();

  // Any other model reaches the variable through __tls_get_addr, which a signal's handler may not.
  [[gnu::tls_model("initial-exec")]] static inline thread_local bool known_to_cover_ = false;

  os::Range pages_;
  os::Relaxed<bool>& broken_;
  BusGuard* next_ = nullptr;
};

}  // namespace hv::mr
