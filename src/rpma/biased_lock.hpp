// The data path's lock, held only across calls that do not sleep.
//
// Any thread may post or poll, but usually only one ever does, and an atomic exchange would cost as
// much as all the library's other work. So the first thread to lock goes on with plain stores. When
// a second comes, it ends that privilege for good, and membarrier stands in for the fence that the
// first has left out.
#pragma once

#include <linux/membarrier.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <hostverbs/rpma.hpp>

namespace hostverbs::internal {

class BiasedLock {
 public:
  class Guard {
   public:
    explicit Guard(BiasedLock& lock) : held_(lock.enter()) {}
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    // Release: the guarded data. Pairs with the next holder's exchange, or with a revoker's wait
    // for the owner.
    ~Guard() { held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool>& held_;
  };

 private:
  static constexpr uintptr_t kNobodyYet = 0;
  static constexpr uintptr_t kEverybody = 1;

  static uintptr_t self() { return reinterpret_cast<uintptr_t>(__builtin_thread_pointer()); }
  static bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

  static bool can_revoke() {
    static const bool registered = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    return registered;
  }

  // Returns the flag whose clearing unlocks.
  std::atomic<bool>& enter() {
    // Relaxed: only this thread can have made itself the owner.
    if (owner_.load(std::memory_order_relaxed) == self()) [[likely]] {
      owner_inside_.store(true, std::memory_order_relaxed);
      // The revoker's membarrier makes this a fence.
      std::atomic_signal_fence(std::memory_order_seq_cst);
      // Acquire only to keep the guarded accesses behind it: no other thread has held the lock.
      if (owner_.load(std::memory_order_acquire) == self()) [[likely]]
        return owner_inside_;
      owner_inside_.store(false, std::memory_order_release);  // As in ~Guard.
    }
    enter_by_exchange();
    return held_;
  }

  // Only the holder of held_ changes owner_, so whoever finds kEverybody finds the revocation done.
  [[gnu::noinline]] void enter_by_exchange() {
    // Both acquires get the guarded data, and pair with the release in ~Guard.
    while (held_.exchange(true, std::memory_order_acquire)) sched_yield();
    const uintptr_t owner = owner_.load(std::memory_order_relaxed);
    if (owner == kEverybody || owner == self()) return;
    owner_ = owner == kNobodyYet ? self() : kEverybody;
    if (owner == kNobodyYet) return;
    // After this, either the owner sees that its bias has ended, or we see the owner inside.
    if (!membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
      const int cause = errno;  // Perhaps from a sandbox that was entered since the bias began.
      owner_ = owner;
      held_.store(false, std::memory_order_release);  // As in ~Guard.
      throw rpma::Error(rpma::Errc::kProvider, "membarrier", cause);
    }
    while (owner_inside_.load(std::memory_order_acquire)) sched_yield();
  }

  std::atomic<uintptr_t> owner_{can_revoke() ? kNobodyYet : kEverybody};
  std::atomic<bool> owner_inside_{false};
  std::atomic<bool> held_{false};
};

}  // namespace hostverbs::internal
