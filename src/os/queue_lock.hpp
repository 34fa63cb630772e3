// The lock of one send, receive or completion queue.
//
// Any thread may use a queue, but usually only one does, and an atomic exchange would then wait for
// the cache lines that the last request wrote into a peer. So a lock that one thread keeps taking
// becomes biased: that thread takes it with plain stores, and another ends the bias by membarrier.
#pragma once

#include <atomic>
#include <cstdint>

#include "os/atomic.hpp"

namespace hv::os {

class QueueLock {
 public:
  // A thread that has waited for long goes before those that come later.
  void lock() {
    if (!enter_biased()) [[unlikely]]
      lock_unbiased();
  }

  bool try_lock() {
    // Relaxed: this only keeps the biased thread from entering twice.
    return !inside_.load(std::memory_order_relaxed) && (enter_biased() || try_lock_unbiased());
  }

  void unlock() {
    if (unbiased_) [[unlikely]]
      return unlock_unbiased();
    leave_biased();
  }

  // Takes the lock only if it is biased to this thread. Flat code then needs no call.
  bool enter_biased() {
    // Relaxed: only this thread can have named itself, when it last held the lock.
    const void* const thread = self();
    if (bias_.load(std::memory_order_relaxed) != thread) return false;
    inside_.store(true, std::memory_order_relaxed);
    // The membarrier in end_bias() makes this a full fence: it sees us inside, or we see no bias.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (bias_.load(std::memory_order_relaxed) == thread) [[likely]]
      return true;
    inside_.store(false, std::memory_order_release);
    return false;
  }

  // Releases the lock after enter_biased(). Release: the queue's state. Pairs with the acquire in
  // lock_unbiased().
  void leave_biased() { inside_.store(false, std::memory_order_release); }

  // For assertions: true if some thread holds the lock. Relaxed: a holder sees its own stores.
  [[nodiscard]] bool is_locked() const {
    return inside_.load(std::memory_order_relaxed) || held_.load(std::memory_order_relaxed);
  }

 private:
  static const void* self() { return __builtin_thread_pointer(); }

  void lock_unbiased();
  bool try_lock_unbiased();
  void unlock_unbiased();
  bool try_take();
  void end_bias();

  std::atomic<const void*> bias_{nullptr};
  // The biased thread holds the lock. No other thread writes this.
  std::atomic<bool> inside_{false};
  std::atomic<bool> held_{false};    // Any thread holds it, the ordinary way.
  std::atomic<bool> wanted_{false};  // A thread that has waited for long is next.

  // Guarded by the lock.
  bool unbiased_ = false;
  uint32_t streak_ = 0;  // How often `last_` has had the lock in a row.
  uint32_t streak_needed_ = 256;
  const void* last_ = nullptr;
  const void* favourite_ = nullptr;  // The one thread that may ever have the bias.
};

}  // namespace hv::os
