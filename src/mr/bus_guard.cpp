#include "mr/bus_guard.hpp"

#include <cerrno>

#include "mr/memory_events.hpp"
#include "os/thread.hpp"

// glibc's other name for sigaction, which the shim does not wrap.
extern "C" int __sigaction(int signal, const struct sigaction* wanted, struct sigaction* before);

namespace hv::mr {
namespace {

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void pass_on(const struct sigaction& action, int signal, siginfo_t* info, void* context) {
  if (has_handler(action)) {
    action.sa_flags& SA_SIGINFO ? action.sa_sigaction(signal, info, context)
                                : action.sa_handler(signal);
    return;
  }
  // The kernel lets no program ignore a fault.
  const bool fault = info->si_code > 0 && info->si_code != BUS_MCEERR_AO;
  if (action.sa_handler == SIG_IGN && !fault) return;
  // The default action, with the first signal's details for the core dump.
  const struct sigaction by_default {};
  __sigaction(signal, &by_default, nullptr);
  if (syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), signal, info) != 0) raise(signal);
}

}  // namespace

// The program's action and ours, locked for as long as this object lives. The handler takes the
// lock too, which is safe because a holder takes no signal.
class BusGuard::Actions {
 public:
  Actions() {
    // Acquire: the actions are as the last holder left them. Pairs with the release in ~Actions().
    for (os::Backoff backoff; locked_.test_and_set(std::memory_order_acquire);) backoff.pause();
  }
  ~Actions() { locked_.clear(std::memory_order_release); }
  Actions(const Actions&) = delete;
  Actions& operator=(const Actions&) = delete;

  // False in the child of a vfork, which shares our variables but has its own actions, and in the
  // child of a bare clone, which may have the lock without its holder. Neither may construct an
  // Actions.
  static bool are_ours() { return process == getpid(); }

  static bool is_installed() {
    struct sigaction now {};
    return __sigaction(SIGBUS, nullptr, &now) == 0 && now.sa_sigaction == handle;
  }

  void install() {
    if (std::exchange(installed_, true)) return;
    __sigaction(SIGBUS, nullptr, &programs);
    follow_program();
  }

  int change(Sigaction* next, const struct sigaction* wanted, struct sigaction* before) {
    if (!installed_) return next(SIGBUS, wanted, before);
    const struct sigaction was = programs;
    if (wanted) programs = *wanted, follow_program();
    if (before) *before = was;
    return 0;
  }

  // The program's action for one delivery of the signal. This applies SA_RESETHAND.
  struct sigaction take() {
    const struct sigaction action = programs;
    if (has_handler(action) && (action.sa_flags & SA_RESETHAND)) programs.sa_handler = SIG_DFL;
    return action;
  }

  static inline os::Relaxed<pid_t> process;
  static inline struct sigaction programs {};

 private:
  // Installs our handler with the program's mask and flags, so that the program's handler runs as
  // it would have without us.
  static void follow_program() {
    struct sigaction ours = programs;
    ours.sa_sigaction = handle;
    ours.sa_flags = static_cast<int>((programs.sa_flags & ~SA_RESETHAND) | SA_SIGINFO);
    // Some run-time systems insist on SA_ONSTACK, and an ignored signal interrupts no call.
    if (!has_handler(programs)) ours.sa_flags |= SA_ONSTACK | SA_RESTART;
    __sigaction(SIGBUS, &ours, nullptr);
  }

  // A forked child has none of the imports, and not the thread that may have held the lock.
  [[gnu::constructor]] static void forget_in_children() {
    pthread_atfork(nullptr, nullptr, [] {
      if (std::exchange(installed_, false) && is_installed())
        __sigaction(SIGBUS, &programs, nullptr);
      process = 0;
      known_to_cover_ = false;
      locked_.clear(std::memory_order_relaxed);
    });
  }

  static inline std::atomic_flag locked_;
  static inline bool installed_ = false;

  const os::NoSignals no_signals_;
  const os::NoCancel no_cancel_;  // The backoff may sleep.
};

void BusGuard::prepare() { Actions::process = getpid(); }

void BusGuard::install() { Actions().install(); }

int BusGuard::change_action(Sigaction* next, const struct sigaction* wanted,
                            struct sigaction* before) {
  return Actions::are_ours() ? Actions().change(next, wanted, before)
                             : next(SIGBUS, wanted, before);
}

void BusGuard::handle(int signal, siginfo_t* info, void* context) {
  if (attempt_ && info->si_code == BUS_ADRERR &&
      attempt_->pages.contains(reinterpret_cast<uintptr_t>(info->si_addr))) {
    // Restores the mask here, since saving it with each sigsetjmp would be a system call.
    pthread_sigmask(SIG_SETMASK, &static_cast<ucontext_t*>(context)->uc_sigmask, nullptr);
    siglongjmp(attempt_->back, 1);
  }
  const int error = errno;
  const struct sigaction action = Actions::are_ours() ? Actions().take() : Actions::programs;
  errno = error;
  pass_on(action, signal, info, context);
}

[[gnu::noinline]] bool BusGuard::ask_the_kernel() {
  sigset_t blocked;
  const bool covers = pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 &&
                      !sigismember(&blocked, SIGBUS) && Actions::is_installed();
  // The answer can be kept only if the shim hears of changes. It hears the signal calls whenever it
  // hears the mapping calls.
  known_to_cover_ = covers && events::hears_mappings;
  return covers;
}

}  // namespace hv::mr
