// The wrappers of the calls that could take SIGBUS away from mr::BusGuard. Every other call goes on
// by a tail call, as memory.hpp explains.
#include <csignal>

#include "mr/bus_guard.hpp"
#include "mr/memory_events.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

using mr::BusGuard;

using Signal = sighandler_t(int, sighandler_t) noexcept;
using Mask = int(int, const sigset_t*, sigset_t*) noexcept;
constinit Next<BusGuard::Sigaction> next_sigaction("sigaction");
constinit Next<Signal> next_signal("signal");
constinit Next<Signal> next_sysv_signal("__sysv_signal");
constinit Next<Mask> next_sigprocmask("sigprocmask");
constinit Next<Mask> next_pthread_sigmask("pthread_sigmask");

// Looks the functions up at load time. Later, dlsym could run in a signal's handler.
[[gnu::constructor]] void find_next_signal_functions() {
  next_sigaction.get(), next_signal.get(), next_sysv_signal.get();
  next_sigprocmask.get(), next_pthread_sigmask.get();
}

// SIGBUS is guarded only once the device has been opened: a sanitizer installs its handler while it
// is still starting.
bool is_guarded(int number) { return number == SIGBUS && mr::events::watched; }

// Does what signal() does, for SIGBUS. signal(2) gives the `flags` of each variant.
[[gnu::noinline]] sighandler_t set_bus_handler(sighandler_t handler, unsigned flags) {
  struct sigaction action {};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  struct sigaction before {};
  return BusGuard::change_action(next_sigaction.get(), &action, &before) == 0 ? before.sa_handler
                                                                              : SIG_ERR;
}

void note_mask(int how, const sigset_t* set) {
  if (set && how != SIG_UNBLOCK && sigismember(set, SIGBUS)) BusGuard::forget_this_thread();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int sigaction(int number, const struct sigaction* wanted,
                         struct sigaction* before) noexcept {
  if (!is_guarded(number)) return next_sigaction.get()(number, wanted, before);
  return BusGuard::change_action(next_sigaction.get(), wanted, before);
}

extern "C" sighandler_t signal(int number, sighandler_t handler) noexcept {
  if (!is_guarded(number) || handler == SIG_ERR) return next_signal.get()(number, handler);
  return set_bus_handler(handler, SA_RESTART);
}

// glibc's header turns signal() into this function under a strict -std=.
extern "C" sighandler_t __sysv_signal(int number, sighandler_t handler) noexcept {
  if (!is_guarded(number) || handler == SIG_ERR) return next_sysv_signal.get()(number, handler);
  return set_bus_handler(handler, SA_RESETHAND | SA_NODEFER);
}

extern "C" int sigprocmask(int how, const sigset_t* set, sigset_t* before) noexcept {
  note_mask(how, set);
  return next_sigprocmask.get()(how, set, before);
}

extern "C" int pthread_sigmask(int how, const sigset_t* set, sigset_t* before) noexcept {
  note_mask(how, set);
  return next_pthread_sigmask.get()(how, set, before);
}

#pragma GCC visibility pop

}  // namespace hv::shim
