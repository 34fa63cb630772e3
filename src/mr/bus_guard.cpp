#include "mr/bus_guard.hpp"

#include <cerrno>
#include <csignal>

#include "mr/memory_events.hpp"
#include "os/thread.hpp"

// glibc's other name for sigaction, which the shim does not wrap.
extern "C" int __sigaction(int signal, const struct sigaction* wanted, struct sigaction* before);

namespace hv::mr {
namespace {

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

// The stand-in is made elsewhere and moved in, since other threads may be using the addresses.
bool replace_by_anonymous(os::Range pages) {
  // Under mlockall a usable mapping would be filled at once, so it starts without access.
  const intptr_t start =
      os::raw::map({0, pages.size()}, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
  if (start == -1) return false;
  const os::Range fresh{static_cast<uintptr_t>(start), start + pages.size()};
  syscall(SYS_munlock, start, fresh.size());
  os::raw::advise(fresh, MADV_DONTFORK);
  os::raw::advise(fresh, MADV_DONTDUMP);
  return os::raw::protect(fresh, PROT_READ | PROT_WRITE) == 0 &&
         syscall(SYS_mremap, start, fresh.size(), fresh.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                 pages.begin) != -1;
}

}  // namespace

// The process's guards, locked for as long as this object lives. The handler takes the lock too,
// which is safe because a holder takes no signal and touches no import.
class BusGuard::List {
 public:
  List() {
    // Acquire: the list is as its last holder left it. Pairs with the release in ~List().
    for (os::Backoff backoff; locked_.test_and_set(std::memory_order_acquire);) backoff.pause();
  }
  ~List() { locked_.clear(std::memory_order_release); }
  List(const List&) = delete;
  List& operator=(const List&) = delete;

  void add(BusGuard& guard) {
    if (installed_in_ == 0) {
      installed_in_ = getpid();
      __sigaction(SIGBUS, nullptr, &programs_);
      install();
    }
    guard.next_ = std::exchange(first_, &guard);
  }

  void remove(const BusGuard& guard) {
    BusGuard** link = &first_;
    while (*link != &guard) link = &(*link)->next_;
    *link = guard.next_;
  }

  int change_action(Sigaction* next, const struct sigaction* wanted, struct sigaction* before) {
    // The child of a vfork has actions of its own, and our variables.
    if (installed_in_ != getpid()) return next(SIGBUS, wanted, before);
    const struct sigaction was = programs_;
    if (wanted) programs_ = *wanted, install();
    if (before) *before = was;
    return 0;
  }

  static bool is_installed() {
    struct sigaction now {};
    return __sigaction(SIGBUS, nullptr, &now) == 0 && now.sa_sigaction == handle;
  }

 private:
  static void handle(int signal, siginfo_t* info, void* context) {
    const int error = errno;
    const bool ours =
        info->si_code == BUS_ADRERR && List().repair(reinterpret_cast<uintptr_t>(info->si_addr));
    errno = error;
    if (ours) return;
    const struct sigaction action = List().take_action();
    pass_on(action, signal, info, context);
  }

  static void install() {
    // With the program's mask and flags, its handler runs as it would have without us.
    struct sigaction ours = programs_;
    ours.sa_sigaction = handle;
    ours.sa_flags = static_cast<int>((programs_.sa_flags & ~SA_RESETHAND) | SA_SIGINFO);
    // Some run-time systems insist on SA_ONSTACK, and an ignored signal interrupts no call.
    if (!has_handler(programs_)) ours.sa_flags |= SA_ONSTACK | SA_RESTART;
    __sigaction(SIGBUS, &ours, nullptr);
  }

  // The program's action for one signal.
  struct sigaction take_action() {
    const struct sigaction action = programs_;
    if (has_handler(action) && (action.sa_flags & SA_RESETHAND)) programs_.sa_handler = SIG_DFL;
    return action;
  }

  bool repair(uintptr_t address) {
    for (BusGuard* guard = first_; guard; guard = guard->next_) {
      if (!guard->pages_.contains(address)) continue;
      if (guard->broken_) return true;  // Another thread's fault came first.
      // The kernel orders this store before any access that reaches the new pages.
      guard->broken_ = true;
      return replace_by_anonymous(guard->pages_);
    }
    return false;
  }

  static void pass_on(const struct sigaction& action, int signal, siginfo_t* info, void* context) {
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

  // A forked child has none of the imports, and not the thread that may have held the lock.
  [[gnu::constructor]] static void forget_in_children() {
    pthread_atfork(nullptr, nullptr, [] {
      first_ = nullptr;
      if (std::exchange(installed_in_, 0) != 0 && is_installed())
        __sigaction(SIGBUS, &programs_, nullptr);
      locked_.clear(std::memory_order_relaxed);
    });
  }

  static inline std::atomic_flag locked_;
  static inline BusGuard* first_ = nullptr;
  static inline pid_t installed_in_ = 0;
  static inline struct sigaction programs_ {};

  const os::NoSignals no_signals_;
  const os::NoCancel no_cancel_;  // The backoff may sleep.
};

BusGuard::BusGuard(os::Range pages, os::Relaxed<bool>& broken) : pages_(pages), broken_(broken) {
  List().add(*this);
}

BusGuard::~BusGuard() { List().remove(*this); }

int BusGuard::change_action(Sigaction* next, const struct sigaction* wanted,
                            struct sigaction* before) {
  return List().change_action(next, wanted, before);
}

[[gnu::noinline]] bool BusGuard::ask_the_kernel() {
  sigset_t blocked;
  const bool covers = pthread_sigmask(SIG_BLOCK, nullptr, &blocked) == 0 &&
                      !sigismember(&blocked, SIGBUS) && List::is_installed();
  // The wrappers of signals stand where those of mappings do.
  known_to_cover_ = covers && events::hears_mappings;
  return covers;
}

}  // namespace hv::mr
