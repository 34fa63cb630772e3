// A process that has been given the id of one that has died.
#pragma once

#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "support/peer.hpp"

namespace hv::test {

// A fork with a chosen process id, which maps a page of zeros at `address` and stops itself.
class Stranger {
 public:
  // A sanitizer knows nothing of a bare clone.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  static constexpr bool kPossible = false;
#else
  static constexpr bool kPossible = true;
#endif

  Stranger(pid_t id, uint64_t address) {
    clone_args arguments{.exit_signal = SIGCHLD, .set_tid = address_of(&id), .set_tid_size = 1};
    // The kernel frees a thread's id a moment after its process has been reaped.
    eventually([&] {
      pid_ = static_cast<pid_t>(syscall(SYS_clone3, &arguments, sizeof arguments));
      return pid_ >= 0 || errno != EEXIST;
    });
    if (pid_ == 0) {
      auto* page = static_cast<volatile uint64_t*>(
          mmap(reinterpret_cast<void*>(address), kPage, PROT_READ | PROT_WRITE,
               MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
      syscall(SYS_kill, syscall(SYS_getpid), SIGSTOP);
      _exit(*page == 0 ? 0 : 1);
    }
    if (exists()) waitpid(pid_, nullptr, WUNTRACED);
  }
  Stranger(const Stranger&) = delete;
  Stranger& operator=(const Stranger&) = delete;
  ~Stranger() {
    if (exists()) end(SIGKILL);
  }

  // False if we may not choose a process id.
  [[nodiscard]] bool exists() const { return pid_ > 0; }
  // Ends the process. True if its page still had the zeros.
  bool was_spared() { return end(SIGCONT) == 0; }

 private:
  int end(int signal_number) {
    int status = -1;
    kill(pid_, signal_number);
    waitpid(std::exchange(pid_, -1), &status, 0);
    return status;
  }

  pid_t pid_ = -1;
};

}  // namespace hv::test
