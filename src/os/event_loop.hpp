// The process's background thread. It sleeps in epoll, with all signals blocked, and calls handlers
// for descriptors and timers.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "os/atomic.hpp"
#include "os/clock.hpp"
#include "os/fd.hpp"
#include "os/robust_mutex.hpp"
#include "os/spin_lock.hpp"

namespace hv::os {

class EventLoop {
 public:
  using Handler = std::function<void()>;
  // Which lock a handler runs under. A kNoLock handler also runs while another thread holds
  // `control`, and may run once more after its Watch is destroyed.
  enum class Needs { kControl, kNoLock };

  enum class Ready { kToRead, kToWrite };

  // Calls a handler while a descriptor is ready. Any thread may make one. Destroy it before the
  // descriptor, and either under the loop's `control` mutex or after stop().
  class Watch {
   public:
    Watch(EventLoop& loop, int fd, Handler handler, Ready ready = Ready::kToRead,
          Needs needs = Needs::kControl);
    ~Watch();
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;

    // Stop and restart watching for input. Any thread may call them. Resuming fails if the kernel
    // is out of memory.
    void suspend();
    [[nodiscard]] bool resume();

   private:
    EventLoop& loop_;
    int fd_;
    uint64_t id_;
  };

  // Calls a handler on the background thread, once for each time that the timer expires.
  class Timer {
   public:
    Timer(EventLoop& loop, Handler handler, Needs needs = Needs::kControl);
    // Has the handler run at `when`, in place of any time set before. Any thread may call it.
    void set(Instant when);

   private:
    Fd fd_;
    Watch watch_;
  };

  // A timer that several users share. It rings at the earliest of their times, after which each
  // must ask again.
  class Alarm {
   public:
    Alarm(EventLoop& loop, Handler handler);
    // Has the handler run no later than `when`. Any thread may call it, under any lock.
    void ring_by(Instant when);

   private:
    SpinLock lock_;
    Instant due_ = kNever;
    Timer timer_;
  };

  // Starts the thread, which holds `alive` from before this returns until stop().
  EventLoop(std::mutex& control, RobustMutex& alive);
  ~EventLoop() { stop(); }

  // For a handler to call. Until `work` returns false the thread does not sleep, but calls `work`
  // between handlers, without `control`.
  void spin(std::function<bool()> work) { work_ = std::move(work); }

  void stop();
  // For a loop whose descriptors the program has closed: the thread ends when it next wakes.
  void abandon() { abandoned_ = true; }
  [[nodiscard]] pid_t thread_id() const { return thread_id_; }

 private:
  struct Watcher {
    Handler handler;
    Needs needs;
  };

  void run();
  std::shared_ptr<Watcher> find(uint64_t id);
  void dispatch(uint64_t id, bool& control_is_kept);

  std::mutex& control_;
  Fd epoll_;
  Fd stop_;
  std::mutex handlers_mutex_;
  std::unordered_map<uint64_t, std::shared_ptr<Watcher>> handlers_;
  uint64_t last_id_ = 0;
  std::function<bool()> work_;
  Relaxed<bool> abandoned_;
  pid_t thread_id_ = 0;
  std::thread thread_;
};

}  // namespace hv::os
