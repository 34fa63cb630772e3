// Which is quicker for a long send to one peer: the request ring, or a system call. The ring is
// two copies that overlap, so it wins only while the two processors share a cache, which
// changes as threads move.
#pragma once

#include <algorithm>

#include "os/atomic.hpp"
#include "os/clock.hpp"

namespace hv::transport {

// Thread-safe, since a lost update only makes one choice worse.
class LongSends {
 public:
  // True to use the ring. Now and then it tries the slower way, a few times in a row so that the
  // caches settle.
  bool choose_ring() {
    sends_.add();
    return (by_ring_ <= by_call_) != (sends_ % 128 < 3);
  }

  void note(bool by_ring, os::Duration time, uint32_t bytes) {
    os::Relaxed<uint64_t>& cost = by_ring ? by_ring_ : by_call_;
    const uint64_t sample = static_cast<uint64_t>(time.count()) * 1024 / bytes;
    // A slow sample may only have been interrupted, so the cost rises by small steps.
    cost = cost == 0 ? sample : std::min<uint64_t>(sample, cost + cost / 4 + 1);
  }

 private:
  os::Relaxed<uint32_t> sends_;
  os::Relaxed<uint64_t> by_ring_;  // Nanoseconds for a KiB, or 0 until it has been tried.
  os::Relaxed<uint64_t> by_call_;
};

}  // namespace hv::transport
