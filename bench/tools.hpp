// What the benchmark's programs have in common.
#pragma once

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <memory>
#include <span>
#include <system_error>
#include <thread>
#include <utility>

namespace bench {

using Clock = std::chrono::steady_clock;

constexpr size_t kBatches = 31;
// Bounds every loop that waits for another process.
constexpr unsigned kTimeLimitSeconds = 60;

inline void require(bool passed, const char* step) {
  if (!passed) throw std::system_error(errno, std::generic_category(), step);
}

// Zeroed pages, which a forked child shares.
template <typename T>
auto map_shared(size_t size = sizeof(T)) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, "mmap");
  const auto unmap = [size](T* address) { munmap(address, size); };
  return std::unique_ptr<T, decltype(unmap)>(static_cast<T*>(pages), unmap);
}

// Private pages, untouched. They last as long as the process.
inline std::span<char> fresh_pages(size_t size) {
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(pages != MAP_FAILED, "mmap");
  return {static_cast<char*>(pages), size};
}

// Sleeps until another process has set the word. The time limit of Child bounds the wait.
template <class T>
T await(const std::atomic<T>& word) {
  while (word == T{}) std::this_thread::sleep_for(std::chrono::microseconds(100));
  return word;
}

inline void move_to(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  require(sched_setaffinity(0, sizeof set, &set) == 0, "sched_setaffinity");
}

// The median over the batches, which leaves out those that the scheduler interrupted.
double nanoseconds_per_step(size_t steps, auto step) {
  std::array<std::chrono::duration<double, std::nano>, kBatches> times{};
  for (size_t batch = 0; batch < kBatches; ++batch) {
    const auto start = Clock::now();
    for (unsigned count = 1; count <= steps; ++count) step(batch, count);
    times[batch] = Clock::now() - start;
  }
  std::ranges::sort(times);
  return times[kBatches / 2].count() / static_cast<double>(steps);
}

inline double nanoseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::nano>(Clock::now() - start).count();
}

// Counts round the CPUs that this process may use.
inline int allowed_cpu(size_t index) {
  cpu_set_t set{};
  require(sched_getaffinity(0, sizeof set, &set) == 0, "sched_getaffinity");
  index %= CPU_COUNT(&set);
  int cpu = 0;
  while (!CPU_ISSET(cpu, &set) || index-- > 0) ++cpu;
  return cpu;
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
    try {
      work();
    } catch (const std::exception& error) {
      fprintf(stderr, "%s: %s\n", program_invocation_short_name, error.what());
      _exit(1);
    }
    _exit(0);
  }
  ~Child() {
    if (pid_ == 0) return;
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  [[nodiscard]] pid_t pid() const { return pid_; }

  void stop() const {
    kill(pid_, SIGSTOP);
    siginfo_t unused{};
    waitid(P_PID, pid_, &unused, WSTOPPED | WEXITED | WNOWAIT);
  }

  void await_success() {
    int status = 0;
    require(waitpid(std::exchange(pid_, 0), &status, 0) > 0, "waitpid");
    if (status != 0) throw std::runtime_error("a child process failed");
  }

 private:
  pid_t pid_;
};

}  // namespace bench
