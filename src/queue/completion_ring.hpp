// A CQ's ring, with no spare entry, as its owner sees it.
//
// Peers write to the shared ring (cq_ring.hpp). The owner's own CQEs stay off those cache lines, in
// a private queue, to which absorb() also moves the shared ring's entries. The private queue is the
// order in which completions are polled, and the CQ's size bounds both parts together.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "queue/cq_ring.hpp"
#include "queue/purge_index.hpp"
#include "queue/send_queue.hpp"

namespace hv::queue {

// A CQE in the private queue, with what only the owner knows of it.
struct Completion {
  [[nodiscard]] bool is_receive() const { return !sends; }

  uint64_t wr_id;
  // For a send: its queue's counters, and the count up to which polling it frees slots.
  // `cqe.src_qp` is then the sender's own QP.
  SendCounters* sends;
  uint32_t send_count;
  Cqe cqe;
  uint64_t ticks;  // Only on a CQ with timestamps.
};

// The CQ's lock guards it, but for idle() and arming().
class CompletionRing {
 public:
  static constexpr size_t kAll = SIZE_MAX;

  // The memory of a ring of one size. It is separate so that a resize can allocate before it locks.
  struct Storage {
    // Rounds `wanted` up to a power of two, but uses no more than `most` of them.
    Storage(os::Segment& segment, uint32_t wanted, uint32_t most = UINT32_MAX);

    unsigned order;
    uint32_t capacity;
    os::Segment::Block header;
    os::Segment::Block entries;
    // Twice the ring's size, since peers that race with push() for the last places get them too.
    std::unique_ptr<Completion[]> completions;
  };

  CompletionRing(Storage storage, uint32_t cq, uint32_t channel);

  [[nodiscard]] uint32_t offset() const { return storage_.header.offset(); }
  [[nodiscard]] uint32_t entries_offset() const { return storage_.entries.offset(); }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(mask_ + 1); }
  [[nodiscard]] uint32_t capacity() const { return storage_.capacity; }
  [[nodiscard]] uint32_t count() const { return count_ - index_.holes(); }
  [[nodiscard]] bool has_absorbed() const { return count_ != 0; }
  [[nodiscard]] bool overrun() const { return header().overrun; }

  // True if there is nothing to poll. It takes no lock, so a polling thread starves no poster.
  [[nodiscard]] bool idle() const {
    // Look at the shared ring's head before the private queue, so that an entry that is moving from
    // one to the other is not missed.
    const uint64_t head = head_.peek();
    const CqRingEntry& next = entries_.peek()[head & mask_.peek()];
    return !irregular_.peek() && count_.peek() == 0 &&
           Claim::position(next.claim.load(std::memory_order_relaxed)) < head;
  }

  // Adds one of the owner's own completions, for the caller to fill in. Null if that overruns the
  // CQ.
  Completion* push() {
    // Positions are claimed in order, so the last free one is claimed only if the CQ is full.
    const uint64_t last = limit_ - 1;
    CqHeader& shared = header();
    if (last < head_ || shared.overrun ||
        Claim::position(entry_at(last).claim.load(std::memory_order_relaxed)) == last)
        [[unlikely]] {
      header().overrun = 1;
      return nullptr;
    }
    assert(count_ < 2 * size());
    Completion& added = at(front_ + count_);
    count_ = count_ + 1;
    shared.limit.store(limit_ = last, std::memory_order_release);  // As in set_limit().
    if (last < lazy_limit_) [[unlikely]] {
      publish_lazy_limit();
      ++lazy_limit_due_;  // Or each poll of a one-entry CQ would publish the lazy limit again.
    }
    return &added;
  }

  // The oldest CQE if it is in the shared ring, and can be taken with no other bookkeeping.
  [[nodiscard]] const CqRingEntry* lone_entry() const {
    if (count_ != 0 || irregular_) return nullptr;
    const uint64_t head = head_;
    const CqRingEntry& oldest = entry_at(head);
    return is_ready(oldest, head) ? &oldest : nullptr;
  }
  // The oldest CQE if it is in the private queue. Null while a peer's CQE waits, which must be
  // absorbed first: a stream of our own completions would otherwise starve it.
  [[nodiscard]] const Completion* lone_completion() {
    return count_ != 0 && !irregular_ && !is_claimed() ? &at(front_) : nullptr;
  }
  // Remove what lone_entry() and lone_completion() gave.
  void drop_entry() {
    assert(count_ == 0 && is_ready(head_));
    head_ = head_ + 1;
    ++limit_;
  }
  void drop_completion() {
    assert(count_ > 0);
    const uint32_t left = count_ - 1;
    front_ = left == 0 ? 0 : front_ + 1;  // Starting again at 0 reuses cached lines.
    count_ = left;
    ++limit_;
  }
  // Removes the oldest absorbed completion, lone or not.
  void drop_oldest() {
    drop_completion();
    if (irregular_) [[unlikely]]
      pass_oldest();
  }
  // Tells producers of the room that drops have made. Call it once for a batch, since a producer
  // near the limit keeps reading that cache line.
  void give_room() {
    const uint64_t limit = limit_;
    header().limit.store(limit, std::memory_order_release);  // As in set_limit().
    if (limit > lazy_limit_due_) [[unlikely]]
      publish_lazy_limit();
  }
  // Prefetches a later entry, for a poller that is behind a stream.
  void fetch_ahead() const { __builtin_prefetch(&entry_at(head_ + kAhead)); }

  // Asks producers for a timestamp with each CQE. Call it before any QP uses the CQ.
  void ask_for_stamps() { header().stamped = 1; }

  // Moves up to `most` entries out of the shared ring. `accept(entry, completion)` makes the
  // completion of one, or returns false to drop it.
  template <class Accept>
  void absorb(size_t most, Accept accept) {
    const auto take = [&](const CqRingEntry& entry) {
      if (count_ < 2 * size() && accept(entry, at(front_ + count_))) count_ = count_ + 1;
    };
    for (const uint64_t end = head_ + size(); head_ < end && most > 0; head_ = head_ + 1) {
      const bool ready = is_ready(head_);
      // A producer finishes a parked entry before it claims its next, so parked entries go first to
      // keep its order. A void position counts against the limit until it is passed, so read on.
      if (!parked_.empty() && unpark(take)) [[unlikely]]
        most = kAll;
      if (ready) {
        take(entry_at(head_));
        --most;
      } else if (!pass_over_head()) {
        break;
      }
    }
    publish_limit();
  }

  // The absorbed completion that has `place` others before it. Only place 0 is right if purge_qp()
  // has left holes.
  const Completion& peek(uint32_t place) {
    assert(place < count_);
    return at(front_ + place);
  }
  // Moves the completion at `place` forward to place `to`.
  void promote(uint32_t place, uint32_t to) {
    for (; place > to; --place) std::swap(at(front_ + place), at(front_ + place - 1));
  }

  // Removes the absorbed completions that `unwanted` picks, and keeps the others in order.
  template <class Unwanted>
  void purge(Unwanted unwanted) {
    uint32_t kept = 0;
    for (uint32_t i = 0; i < count_; ++i) {
      if (!index_.is_hole(i) && !unwanted(at(front_ + i))) at(front_ + kept++) = at(front_ + i);
    }
    count_ = kept;
    index_ = {};
    note_regularity();
    publish_limit();
  }
  // Removes the absorbed completions of the QP with this index, in amortized time that depends only
  // on their number. It may leave holes.
  void purge_qp(uint16_t qp, const std::function<void(const Completion&)>& removed);

  // Frees the entries that a dead producer had claimed. Absorb everything before and after.
  void forget(Token token);

  // Any thread may ask. Relaxed: the arming word guards no other data.
  [[nodiscard]] Arming arming() const {
    return header_.peek()->arming.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_far_past(Arming armed) const {
    return static_cast<uint32_t>(head_) - armed.position > 1U << 30;
  }
  // Returns the arming as it was.
  Arming disarm() { return header().arming.exchange({}, std::memory_order_relaxed); }
  // Arms a ring that is disarmed. Absorb afterwards, since a CQE may have just missed the arming.
  void arm(Arm arm, uint8_t bit);

  // Tells producers to wait during a resize, or to go on.
  void close(bool closed);
  // Swaps in other storage. The ring is closed, disarmed and absorbed, has no producer, and
  // count() fits.
  void resize(Storage& storage);

 private:
  [[nodiscard]] CqHeader& header() const { return *static_cast<CqHeader*>(header_); }
  [[nodiscard]] CqRingEntry& entry_at(uint64_t position) const {
    return static_cast<CqRingEntry*>(entries_)[position & mask_];
  }
  Completion& at(uint32_t index) { return storage_.completions[index & completions_mask_]; }

  [[nodiscard]] bool is_ready(uint64_t position) const {
    return is_ready(entry_at(position), position);
  }
  [[nodiscard]] bool is_ready(const CqRingEntry& entry, uint64_t position) const {
    // Acquire: the CQE and its payload are valid once the entry shows this lap. Pairs with
    // CqRing::publish().
    return entry.ready_lap.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(position >> storage_.order);
  }

  // True if a producer has claimed the head. Relaxed: nothing of the entry is read because of it.
  [[nodiscard]] bool is_claimed() const {
    return Claim::position(entry_at(head_).claim.load(std::memory_order_relaxed)) >= head_;
  }

  // For a head that is not ready: true if it is void, or has now been parked.
  bool pass_over_head() {
    // Acquire: the entries that this producer published earlier. Pairs with CqRing::claim().
    const uint64_t claim = entry_at(head_).claim.load(std::memory_order_acquire);
    return Claim::position(claim) == head_ && ((claim & Claim::kVoid) || park(claim));
  }

  // Takes the parked entries that their producers have finished. True if there were any.
  template <class Take>
  bool unpark(Take take) {
    const auto finished = [&](uint64_t claim) {
      if (!is_ready(Claim::position(claim))) return false;
      take(entry_at(Claim::position(claim)));
      release_parked(claim);
      return true;
    };
    const bool any = std::erase_if(parked_, finished) > 0;
    note_regularity();
    return any;
  }

  // Release: the entries below the limit's last lap have been read. Pairs with CqRing::has_room().
  void set_limit(uint64_t limit) {
    header().limit.store(limit_ = limit, std::memory_order_release);
  }
  void publish_lazy_limit() {
    lazy_limit_ = limit_ - std::min<uint64_t>(limit_, size() / 4);
    lazy_limit_due_ = lazy_limit_ + size() / 2;
    header().lazy_limit.store(lazy_limit_, std::memory_order_release);  // As in set_limit().
  }
  void publish_limit() {
    set_limit(head_ + capacity() - count());
    if (limit_ < lazy_limit_ || limit_ > lazy_limit_due_) publish_lazy_limit();
  }

  void note_regularity() { irregular_ = !parked_.empty() || index_.size() != 0; }
  bool index_all();
  void pass_oldest();
  void pass_holes();
  void close_holes();

  void open_ring();
  bool park(uint64_t claim);
  void release_parked(uint64_t claim);

  Storage storage_;
  os::Published<CqHeader*> header_;
  os::Published<CqRingEntry*> entries_;
  os::Published<uint64_t> mask_;
  os::Published<uint64_t> head_;
  os::Published<uint32_t> count_;  // In the private queue, from `front_` on, with its holes.
  os::Published<bool> irregular_;  // An entry is parked, or `index_` must hear of each poll.
  uint32_t front_ = 0;
  uint32_t completions_mask_ = 0;
  uint64_t limit_ = 0;
  uint64_t lazy_limit_ = 0;
  uint64_t lazy_limit_due_ = 0;   // The limit past which the lazy limit is raised.
  std::vector<uint64_t> parked_;  // The claims of the parked entries, oldest first.
  uint16_t arm_serial_ = 0;
  uint32_t cq_;
  uint32_t channel_;
  PurgeIndex index_;
};

}  // namespace hv::queue
