// The lock of whichever thread receives packets or runs the QPs' timers.
#pragma once

#include <thread>

#include "os/atomic.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

// Pollers try it without pause, and would never be seen to have let go. So whoever waits in lock()
// goes before them.
class RxLock {
 public:
  bool try_lock() { return !wanted() && lock_.try_lock(); }
  void lock() { try_lock_until(os::kNever); }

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

  // For a poller, which has nothing to do if it fails. A holder that stays for long has probably
  // been preempted, so the poller then yields, and at last sleeps, as one of a higher priority
  // must.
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
  os::Relaxed<uint32_t> misses_;      // Since the last unlock(). Also only a hint.
};

}  // namespace hv::roce
