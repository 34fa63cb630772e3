// A child process that runs lambdas for the test, so that a test of two processes reads from top
// to bottom:
//
//   Process other;
//   EXPECT_NE(other.call([] { return getpid(); }), getpid());
//
// The child is a fork, so code has the same address in both, and a lambda travels as its bytes.
// Capture by value: a reference means the child's copy of the variable, as it was at the fork.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>

namespace hv::test {

// Inside a call: keeps `object` alive until the process finishes. The latest is destroyed first.
void keep_alive(std::shared_ptr<void> object);

template <class T>
T& keep(T object) {
  auto kept = std::make_shared<T>(std::move(object));
  keep_alive(kept);
  return *kept;
}

// An expectation that fails in the child fails the test, and an exception there is thrown here.
// The child dies with the thread that made it.
class Process {
 public:
  Process();
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  template <class Function>
  auto call(Function function) {
    start(function);
    return result<std::invoke_result_t<Function>>();
  }

  // A call in two halves, between which the child runs beside the test.
  template <class Function>
  void start(Function function) {
    using Result = std::invoke_result_t<Function>;
    static_assert(kTravels<Function>, "capture only plain values");
    const Job job = [](void* captures, [[maybe_unused]] void* result) -> size_t {
      if constexpr (std::is_void_v<Result>) {
        (*static_cast<Function*>(captures))();
        return 0;
      } else {
        static_assert(kTravels<Result>, "return only plain values");
        new (result) Result((*static_cast<Function*>(captures))());
        return kSize<Result>;
      }
    };
    send_job(job, &function, sizeof function);
  }

  template <class Result = void>
  Result result() {
    if constexpr (std::is_void_v<Result>) {
      await_result(nullptr, 0);
    } else {
      Result value{};
      await_result(&value, kSize<Result>);
      return value;
    }
  }

  pid_t pid() const { return pid_; }
  // These two return once the signal has had its effect.
  void stop();
  void kill();
  void resume();
  // For a child that sends itself SIGSTOP or SIGKILL.
  void await_stop();
  void await_kill();
  // Lets the child destroy what it keeps, and expects it to exit with status 0.
  void finish();

 private:
  using Job = size_t (*)(void* captures, void* result);
  static constexpr size_t kMaxBytes = 1024;

  template <class T>
  static constexpr size_t kSize =
      sizeof(T);  // NOLINT(bugprone-sizeof-expression): may be a pointer
  template <class T>
  static constexpr bool kTravels = (std::is_trivially_copy_constructible_v<T> &&
                                    std::is_trivially_destructible_v<T> && kSize<T> <= kMaxBytes);

  struct Call;
  struct Reply;

  [[noreturn]] void serve() const;
  void send_job(Job job, const void* captures, size_t size);
  void await_result(void* result, size_t size);
  int reap();

  pid_t pid_ = 0;
  int socket_ = -1;
  bool busy_ = false;
};

// Holds a process as a debugger would.
class Stopped {
 public:
  explicit Stopped(Process& process) : process_(process) { process_.stop(); }
  Stopped(const Stopped&) = delete;
  Stopped& operator=(const Stopped&) = delete;
  ~Stopped() { process_.resume(); }

 private:
  Process& process_;
};

}  // namespace hv::test
