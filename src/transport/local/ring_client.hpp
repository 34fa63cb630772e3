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

// Thread-safe: `lock_` guards it. Its results are those of Owner::transfer().
class RingClient {
 public:
  RingClient(Peer& peer, os::SegmentView segment, shm::RequestRing& ring);

  // Has the target move the pieces. Unless the ring is `required`, this takes back the pieces that
  // the target does not move promptly, leaves them to the caller, and skips the ring for a while.
  int execute(const MrAccess& access, Pieces& pieces, bool required);

  // For the caller that got EINPROGRESS: passes the finished requests, up to `most` bytes, to
  // `take(result, length)`. A write's result is null. The caller keeps the ring only if this gives
  // EINPROGRESS again, as it also does if finished requests are left.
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
  // For the same caller, to give up the ring without collecting. The requests may still take
  // effect.
  void abandon();

 private:
  // A private copy of what a posted request says, which the target cannot change.
  struct PostedRequest {
    uint32_t length;
    uint8_t unit;
  };

  PostedRequest& posted(uint64_t sequence) { return posted_[sequence % shm::kMaxPieces]; }
  const std::byte* result_of(uint64_t sequence);
  bool is_free();
  void post(const MrAccess& access, const Pieces& pieces);
  bool await_answer(bool required);
  void take_back();
  void take_back_and_wait();
  std::optional<uint64_t> target_has_left();
  bool settle();
  bool worth_asking();
  void note_miss(const MrAccess& access);

  Peer& peer_;
  shm::SegmentHeader& target_;
  shm::RequestRing& ring_;
  const uint32_t offset_;

  os::QueueLock lock_;  // Guards the rest.
  // One batch is in the ring at a time: from `next_`, the first request that is not collected, to
  // `last_`.
  uint64_t next_ = 1;
  uint64_t last_ = 0;
  uint64_t taken_back_ = 0;
  bool fetches_ = false;
  bool held_for_caller_ = false;
  bool maybe_serving_ = false;  // A stopped thread of the target may be inside an earlier batch.
  os::Instant next_look_;       // When to check again whether the target is stopped.
  // A batch is *settled* once the target will execute no more of it. It then got as far as
  // `last_done_`.
  bool settled_ = false;
  uint64_t last_done_ = 0;
  int error_ = 0;
  std::array<PostedRequest, shm::kMaxPieces> posted_{};

  // Only posting a request shows whether the target attends. After misses, ever more requests skip
  // the ring.
  uint32_t attendance_ = 0;
  uint32_t backoff_ = 0;
  uint32_t to_skip_ = 0;
  uint32_t hits_ = 0;
  uint32_t misses_ = 0;
  uint32_t misses_per_wake_up_ = 1;
  os::Instant last_miss_;
};

}  // namespace hv::transport
