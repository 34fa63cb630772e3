// The requester's side of a request ring (shm/request_ring.hpp). All QPs that lead to one peer
// share it.
#pragma once

#include "os/queue_lock.hpp"
#include "os/segment.hpp"
#include "shm/request_ring.hpp"
#include "shm/segment_header.hpp"
#include "transport/access.hpp"

namespace hv::transport {

class Peer;

// Thread-safe. Results are those of Owner::transfer().
class RingClient {
 public:
  RingClient(Peer& peer, os::SegmentView segment, shm::RequestRing& ring);

  // Has the target move the pieces. Unless that is `required`, it leaves those that the target does
  // not take promptly, and then for a while does not ask.
  int execute(const Access& access, Pieces& pieces, bool required);

  // For the caller that got EINPROGRESS: passes the finished requests, up to `most` bytes, to
  // `take(result, length)`. A write's result is null. The ring is free again on any result but
  // EINPROGRESS, which it also gives if finished requests are left.
  template <class Take>
  int collect(uint64_t most, Take take) {
    const std::lock_guard held(lock_);
    if (!settle()) return EINPROGRESS;
    for (; next_ <= last_done_; ++next_) {
      const uint32_t length = posted(next_).length;
      if (length > most) return EINPROGRESS;
      take(result_of(next_), length);
      most -= length;
    }
    held_for_caller_ = false;
    return most > 0 ? error_ : 0;
  }
  // For the same caller, in place of that. The requests may still take effect.
  void abandon();

 private:
  // What we have posted, where the target cannot change it.
  struct Posted {
    uint32_t length;
    uint8_t unit;
  };

  Posted& posted(uint64_t sequence) { return posted_[sequence % shm::kMaxPieces]; }
  const std::byte* result_of(uint64_t sequence);
  bool is_free();
  void post(const Access& access, const Pieces& pieces);
  bool await_answer(bool required);
  void take_back();
  void take_back_and_wait();
  std::optional<uint64_t> target_has_left();
  bool settle();
  bool worth_asking();
  void note_miss(const Access& access);

  Peer& peer_;
  shm::SegmentHeader& target_;
  shm::RequestRing& ring_;
  const uint32_t offset_;

  os::QueueLock lock_;  // Guards the rest.
  // One batch at a time: from `next_`, the first that is not collected, to `last_`.
  uint64_t next_ = 1;
  uint64_t last_ = 0;
  uint64_t taken_back_ = 0;
  bool fetches_ = false;
  bool held_for_caller_ = false;
  bool maybe_serving_ = false;  // A stopped thread of the target may be inside an earlier batch.
  os::Instant next_look_;       // At whether the target is stopped.
  // Once the batch is settled, the target executes no more of it.
  bool settled_ = false;
  uint64_t last_done_ = 0;
  int error_ = 0;
  std::array<Posted, shm::kMaxPieces> posted_{};

  // Whether the target attends is learnt by asking, and ever less often.
  uint32_t attendance_ = 0;
  uint32_t backoff_ = 0;
  uint32_t to_skip_ = 0;
  uint32_t hits_ = 0;
  uint32_t misses_ = 0;
  uint32_t misses_per_wake_up_ = 1;
  os::Instant last_miss_;
};

}  // namespace hv::transport
