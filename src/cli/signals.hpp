// Signals in a process that runs CMD as its child, and stands in for CMD towards its own parent.
#pragma once

#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

namespace hv::cli {

// Blocks signals so that they can be passed on. Those of job control stay unblocked, and stop this
// process along with CMD.
class BlockedSignals {
 public:
  // If SIGCHLD stayed ignored, the kernel would discard the child's status.
  BlockedSignals() : inherited_child_action_(signal(SIGCHLD, SIG_DFL)) {
    sigfillset(&blocked_);
    for (const int number : {SIGTSTP, SIGTTIN, SIGTTOU}) sigdelset(&blocked_, number);
    sigprocmask(SIG_BLOCK, &blocked_, &inherited_mask_);
  }

  [[nodiscard]] const sigset_t& set() const { return blocked_; }

  // For the child, before it becomes CMD.
  void restore() const {
    signal(SIGCHLD, inherited_child_action_);
    sigprocmask(SIG_SETMASK, &inherited_mask_, nullptr);
  }

 private:
  sighandler_t inherited_child_action_;
  sigset_t blocked_{};
  sigset_t inherited_mask_{};
};

// Whether to pass on a signal with this si_code. A terminal's signals reach the whole process group
// by themselves, except the hang-up, which goes only to the session's leader.
inline bool is_for_child(int number, int code) {
  return code <= SI_USER || (number == SIGHUP && getsid(0) == getpid());
}

// Ends this process as CMD ended, but leaves no core dump to replace CMD's.
[[noreturn]] inline void die_of(int number) {
  prctl(PR_SET_DUMPABLE, 0);
  signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
  _exit(128 + number);
}

}  // namespace hv::cli
