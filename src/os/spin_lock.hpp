#pragma once

#include <atomic>

#include "os/thread.hpp"

namespace hv::os {

// A lock for short work. Unlocking is a plain store: a mutex's atomic exchange would wait there for
// the cache lines that the request has just written into a peer.
class SpinLock {
 public:
  // Acquire: the data that the lock guards. Pairs with the release in unlock().
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }
  void unlock() { held_.store(false, std::memory_order_release); }

  // For assertions: true if some thread holds the lock.
  [[nodiscard]] bool is_locked() const { return held_.load(std::memory_order_relaxed); }

  void lock() {
    if (try_lock()) [[likely]]
      return;
    Backoff backoff;
    while (held_.load(std::memory_order_relaxed) || !try_lock()) backoff.pause();
  }

 private:
  std::atomic<bool> held_{false};
};

}  // namespace hv::os
