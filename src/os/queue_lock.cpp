#include "os/queue_lock.hpp"

#include <linux/membarrier.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <thread>

#include "os/thread.hpp"

namespace hv::os {
namespace {

// Ending a bias costs microseconds, so each ending doubles the streak that earns the next, up to
// this.
constexpr uint32_t kLongestStreak = 1 << 16;

bool membarrier(int command) { return syscall(SYS_membarrier, command, 0, 0) == 0; }

// Registers at load time, since in a process that has threads this call takes milliseconds.
const bool may_bias = membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);

}  // namespace

bool QueueLock::try_take() {
  // Acquire: the queue's state. Pairs with the release in unlock_unbiased().
  return !held_.load(std::memory_order_relaxed) && !held_.exchange(true, std::memory_order_acquire);
}

void QueueLock::end_bias() {
  // Relaxed: `held_` orders the writers of the bias, and the membarrier its one other reader.
  if (!bias_.load(std::memory_order_relaxed)) return;
  bias_.store(nullptr, std::memory_order_relaxed);
  streak_needed_ = std::min(2 * streak_needed_, kLongestStreak);
  streak_ = 0;
  if (membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) return;
  // A sandbox now refuses membarrier, so sleep for longer than any store stays in a processor's
  // buffer, and never bias this lock again.
  const NoCancel no_cancel;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));
  streak_needed_ = 0;
}

[[gnu::noinline]] void QueueLock::lock_unbiased() {
  // Relaxed: `wanted_` only decides whose turn it is.
  for (Backoff backoff; wanted_.load(std::memory_order_relaxed) || !try_take(); backoff.pause()) {
    if (!backoff.sleeping() || wanted_.exchange(true, std::memory_order_relaxed)) continue;
    for (Backoff next_in_line; !try_take();) next_in_line.pause();
    wanted_.store(false, std::memory_order_relaxed);
    break;
  }
  end_bias();
  // Acquire: the queue's state. Pairs with the release in leave_biased().
  for (Backoff backoff; inside_.load(std::memory_order_acquire);) backoff.pause();
  unbiased_ = true;
}

[[gnu::noinline]] bool QueueLock::try_lock_unbiased() {
  if (wanted_.load(std::memory_order_relaxed) || !try_take()) return false;
  end_bias();
  // As in lock_unbiased() and unlock_unbiased().
  if (!inside_.load(std::memory_order_acquire)) return unbiased_ = true;
  held_.store(false, std::memory_order_release);
  return false;
}

[[gnu::noinline]] void QueueLock::unlock_unbiased() {
  unbiased_ = false;
  streak_ = last_ == self() ? streak_ + 1 : 1;
  last_ = self();
  if (streak_ == streak_needed_ && streak_needed_ != 0 && may_bias &&
      (!favourite_ || favourite_ == self())) {
    bias_.store(favourite_ = self(), std::memory_order_relaxed);
  }
  // Release: the queue's state, and the bias. Pairs with the acquire in try_take().
  held_.store(false, std::memory_order_release);
}

}  // namespace hv::os
