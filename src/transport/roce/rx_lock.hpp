// The lock of whichever thread receives packets or runs the QPs' timers.
#pragma once

#include <thread>

#include "os/atomic.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

// A spin lock that favours waiters. Pollers take and release it without pause, so a thread in
// lock() might never find it free. try_lock() therefore fails while a thread waits.
class RxLock {
 public:
  bool try_lock() { return !wanted() && lock_.try_lock(); }
  void lock() { try_lock_until(os::kNever); }

  // For assertions: true if some thread holds the lock.
  [[nodiscard]] bool is_locked() const { return lock_.is_locked(); }

  void unlock() {
    misses_ = 0;
    lock_.unlock();
  }

  bool try_lock_until(os::Instant end) {
    if (lock_.try_lock()) return true;
    waiters_.fetch_add(1, std::memory_order_relaxed);
    bool taken = false;
    for (os::Backoff backoff; !(taken = lock_.try_lock()); backoff.pause()) {
      if (!backoff.spinning() && os::Clock::now() >= end) break;
    }
    waiters_.fetch_sub(1, std::memory_order_relaxed);
    return taken;
  }

  // For a poller, which has nothing else to do. A thread that holds the lock for long has probably
  // been preempted, so the poller then yields. In the end the poller sleeps, since yielding gives
  // no time to a thread of lower priority.
  bool try_lock_or_yield() {
    if (try_lock()) return true;
    const uint32_t misses = misses_;
    misses_ = misses + 1;
    if (misses >= kMissesBeforeSleep) {
      const os::NoCancel no_cancel;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    } else if (misses >= kMissesBeforeYield || wanted()) {
      std::this_thread::yield();
    }
    return false;
  }

 private:
  static constexpr uint32_t kMissesBeforeYield = 16;
  static constexpr uint32_t kMissesBeforeSleep = 512;

  [[nodiscard]] bool wanted() const { return waiters_.load(std::memory_order_relaxed) != 0; }

  os::SpinLock lock_;
  std::atomic<unsigned> waiters_{0};  // Relaxed: only a hint.
  os::Relaxed<uint32_t> misses_;      // Failed tries since the last unlock(). Also only a hint.
};

}  // namespace hv::roce
