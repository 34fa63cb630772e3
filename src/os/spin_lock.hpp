#pragma once

#include <atomic>

#include "os/thread.hpp"

namespace hv::os {

// A lock for short work. Unlocking is a plain store: a mutex's atomic exchange would wait there for
// the cache lines that the request has just written into a peer.
class SpinLock {
 public:
  // Acquire pairs with the release in unlock().
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

  void lock() {
    if (try_lock()) [[likely]]
      return;
    Backoff backoff;
    while (held_.load(std::memory_order_relaxed) || !try_lock()) backoff.pause();
  }

 private:
  std::atomic<bool> held_{false};
};

// For a lock that pollers try without pause, and would otherwise never be seen to have let go.
// Whoever waits in lock() goes before them.
class PolledLock {
 public:
  [[nodiscard]] bool wanted() const { return waiters_.load(std::memory_order_relaxed) != 0; }
  bool try_lock() { return !wanted() && lock_.try_lock(); }
  void unlock() { lock_.unlock(); }

  void lock() {
    if (lock_.try_lock()) return;
    waiters_.fetch_add(1, std::memory_order_relaxed);
    lock_.lock();
    waiters_.fetch_sub(1, std::memory_order_relaxed);
  }

 private:
  SpinLock lock_;
  std::atomic<unsigned> waiters_{0};  // Relaxed: only a hint.
};

}  // namespace hv::os
