// What the benchmark's programs have in common.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <system_error>

namespace bench {

// Bounds every loop that waits for another process.
constexpr unsigned kTimeLimitSeconds = 60;

inline void require(bool passed, const char* step) {
  if (!passed) throw std::system_error(errno, std::generic_category(), step);
}

// A process that runs `work`, and ends with this object or with its parent.
class Child {
 public:
  template <class Work>
  explicit Child(Work work) : pid_(fork()) {
    require(pid_ >= 0, "fork");
    alarm(kTimeLimitSeconds);
    if (pid_ != 0) return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    work();
    _exit(0);
  }
  ~Child() {
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

 private:
  pid_t pid_;
};

}  // namespace bench
