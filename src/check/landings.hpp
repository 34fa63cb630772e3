// Where the device has lately written into this process's buffers. A buffer whose checksum has
// changed is the program's mistake only if the device did not change it.
#pragma once

#include <array>
#include <mutex>

#include "os/atomic.hpp"
#include "os/mapping.hpp"
#include "os/spin_lock.hpp"

namespace hv::check {

// A ring of the latest writes, each with the moment at which it ended. Thread-safe: `lock_` guards
// it, and no other lock is taken under that one.
class Landings {
 public:
  using Ticket = uint64_t;  // Never 0.
  using Moment = uint64_t;

  [[nodiscard]] Moment now() const { return now_; }

  // The device may write to `bytes` from now until end().
  Ticket begin(os::Range bytes) {
    const std::lock_guard held(lock_);
    return add(bytes, kUnended);
  }

  void end(Ticket ticket) {
    const std::lock_guard held(lock_);
    now_.add();
    if (last_ - ticket < kKept) {
      entries_[ticket % kKept].ended = now_;
    } else {
      --forgotten_unended_;
      forgotten_until_ = now_;
    }
  }

  // The device has just written to `bytes`.
  void note(os::Range bytes) {
    const std::lock_guard held(lock_);
    now_.add();
    add(bytes, now_);
  }

  // Whether a write other than `except` may have touched `bytes` after the moment `since`.
  bool may_have_touched(os::Range bytes, Moment since, Ticket except = 0) {
    const std::lock_guard held(lock_);
    if (forgotten_unended_ > 0 || forgotten_until_ > since) return true;
    for (Ticket ticket = last_; ticket > 0 && last_ - ticket < kKept; --ticket) {
      const Entry& entry = entries_[ticket % kKept];
      if (ticket != except && entry.ended > since && !(entry.bytes & bytes).empty()) return true;
    }
    return false;
  }

 private:
  static constexpr size_t kKept = 1024;
  static constexpr Moment kUnended = UINT64_MAX;

  struct Entry {
    os::Range bytes;
    Moment ended = 0;
  };

  Ticket add(os::Range bytes, Moment ended) {
    Entry& entry = entries_[++last_ % kKept];
    if (entry.ended == kUnended) {
      ++forgotten_unended_;
    } else {
      forgotten_until_ = std::max(forgotten_until_, entry.ended);
    }
    entry = {bytes, ended};
    return last_;
  }

  os::SpinLock lock_;
  os::Relaxed<Moment> now_;
  Ticket last_ = 0;
  // Of the entries that newer ones have replaced: how many go on, and when the last one ended.
  uint64_t forgotten_unended_ = 0;
  Moment forgotten_until_ = 0;
  std::array<Entry, kKept> entries_{};
};

}  // namespace hv::check
