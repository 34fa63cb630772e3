// A completion ring with no spare entry, as its owner sees it.
//
// Peers write to the shared ring (cq_ring.hpp). The owner's own completions stay off those lines,
// in a private queue, to which absorb() also moves the shared ring's entries. That queue is the one
// order in which completions are polled, and the ring's size bounds both parts together.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "queue/cq_ring.hpp"
#include "queue/purge_index.hpp"
#include "queue/send_queue.hpp"

namespace hv::queue {

struct Completion {
  [[nodiscard]] bool is_receive() const { return !sends; }

  uint64_t wr_id;
  // For a send: its queue, and how many requests polling it retires. `cqe.src_qp` is its own QP.
  SendCounters* sends;
  uint32_t send_count;
  Cqe cqe;
  uint64_t ticks;  // Only on a CQ with timestamps.
};

// The caller serializes all calls but idle() and arming().
class CompletionRing {
 public:
  static constexpr size_t kAll = SIZE_MAX;

  // What a ring of one size needs. It is apart so that resizing can allocate before it locks.
  struct Storage {
    // Rounds `entries` up to a power of two, but uses no more than `most` of them.
    Storage(os::Segment& segment, uint32_t entries, uint32_t most = UINT32_MAX);

    unsigned order;
    uint32_t capacity;
    os::Segment::Block header;
    os::Segment::Block slots;
    // Twice the size: a producer that races with push() for the last place gets one too.
    std::unique_ptr<Completion[]> completions;
  };

  CompletionRing(Storage storage, uint32_t cq, uint32_t channel);

  [[nodiscard]] uint32_t offset() const { return storage_.header.offset(); }
  [[nodiscard]] uint32_t entries_offset() const { return storage_.slots.offset(); }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(mask_ + 1); }
  [[nodiscard]] uint32_t capacity() const { return storage_.capacity; }
  [[nodiscard]] uint32_t count() const { return count_ - index_.holes(); }
  [[nodiscard]] bool has_absorbed() const { return count_ != 0; }
  [[nodiscard]] bool overrun() const { return header().overrun; }

  // True if there is nothing to poll. It takes no lock, so a polling thread starves no poster.
  [[nodiscard]] bool idle() const {
    // In the order in which an entry moves, so that one is not missed on its way.
    const uint64_t head = head_.peek();
    const CqRingEntry& next = slots_.peek()[head & mask_.peek()];
    return !irregular_.peek() && count_.peek() == 0 &&
           Claim::position(next.claim.load(std::memory_order_relaxed)) < head;
  }

  // Makes room for one of the owner's completions, for the caller to fill in. Null if that overruns
  // the ring.
  Completion* push() {
    // Positions are claimed in order, so this one is taken only if the shared ring fills the rest.
    const uint64_t last = limit_ - 1;
    CqHeader& shared = header();
    if (last < head_ || shared.overrun ||
        Claim::position(slot(last).claim.load(std::memory_order_relaxed)) == last) [[unlikely]] {
      header().overrun = 1;
      return nullptr;
    }
    Completion& added = at(front_ + count_);
    count_ = count_ + 1;
    shared.limit.store(limit_ = last, std::memory_order_release);  // As in set_limit().
    if (last < lazy_limit_) [[unlikely]] {
      publish_lazy_limit();
      ++lazy_limit_due_;  // In a ring of one entry, the poll of this one would raise it again.
    }
    return &added;
  }

  // The oldest entry, where taking it needs nothing more. At most one of the two is not null.
  [[nodiscard]] const CqRingEntry* lone_entry() const {
    if (count_ != 0 || irregular_) return nullptr;
    const uint64_t head = head_;
    const CqRingEntry& oldest = slot(head);
    return is_ready(oldest, head) ? &oldest : nullptr;
  }
  // A peer's entry that waits is taken in first, so that our own cannot keep it waiting for ever.
  [[nodiscard]] const Completion* lone_completion() {
    return count_ != 0 && !irregular_ && !is_claimed() ? &at(front_) : nullptr;
  }
  // These two remove what those gave.
  void drop_entry() {
    head_ = head_ + 1;
    ++limit_;
  }
  void drop_completion() {
    const uint32_t left = count_ - 1;
    front_ = left == 0 ? 0 : front_ + 1;  // Keeps to the lines that are in the cache.
    count_ = left;
    ++limit_;
  }
  // Removes the oldest absorbed completion, lone or not.
  void drop_oldest() {
    drop_completion();
    if (irregular_) [[unlikely]]
      pass_oldest();
  }
  // Once after those, since a producer that is near the limit keeps reading its line.
  void give_room() {
    const uint64_t limit = limit_;
    header().limit.store(limit, std::memory_order_release);  // As in set_limit().
    if (limit > lazy_limit_due_) [[unlikely]]
      publish_lazy_limit();
  }
  // For a poller that is behind a stream.
  void fetch_ahead() const { __builtin_prefetch(&slot(head_ + kAhead)); }

  // Has producers give the time with each entry. Call it before there are any.
  void ask_for_stamps() { header().stamped = 1; }

  // Moves up to `most` entries out of the shared ring. `accept(slot, completion)` makes the
  // completion of one, or returns false to drop it.
  template <class Accept>
  void absorb(size_t most, Accept accept) {
    const auto take = [&](const CqRingEntry& entry) {
      if (count_ < 2 * size() && accept(entry, at(front_ + count_))) count_ = count_ + 1;
    };
    for (const uint64_t end = head_ + size(); head_ < end && most > 0; head_ = head_ + 1) {
      const bool ready = is_ready(head_);
      // A producer finishes a parked entry before it claims its next, so those go first. The
      // position that one left void counts against the limit until it is passed, so read on.
      if (!parked_.empty() && unpark(take)) [[unlikely]]
        most = kAll;
      if (ready) {
        take(slot(head_));
        --most;
      } else if (!pass_over_head()) {
        break;
      }
    }
    publish_limit();
  }

  // The absorbed completion that has `place` others before it, if purge_qp() has left no holes.
  // The oldest is never one.
  const Completion& peek(uint32_t place) { return at(front_ + place); }
  // Lets it overtake, up to place `to`.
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
  // The same for those of the QP with this index, at an amortized cost that only their number
  // decides. It may leave holes.
  void purge_qp(uint16_t qp, const std::function<void(const Completion&)>& removed);

  // Frees the slots that a dead producer had claimed. Absorb everything before and after.
  void forget(Token token);

  // Relaxed, as in CqRing::wake(). Any thread may ask.
  [[nodiscard]] Arming arming() const {
    return header_.peek()->arming.load(std::memory_order_relaxed);
  }
  [[nodiscard]] bool is_far_past(Arming armed) const {
    return static_cast<uint32_t>(head_) - armed.position > 1U << 30;
  }
  // Returns what it was.
  Arming disarm() { return header().arming.exchange({}, std::memory_order_relaxed); }
  // For a ring that is disarmed. Absorb afterwards: a CQE may have just missed it.
  void arm(Arm arm, uint8_t bit);

  // Tells producers to wait, or to go on.
  void close(bool closed);
  // Swaps in other storage. The ring is closed, disarmed and absorbed, has no producer, and
  // count() fits.
  void resize(Storage& storage);

 private:
  [[nodiscard]] CqHeader& header() const { return *static_cast<CqHeader*>(header_); }
  [[nodiscard]] CqRingEntry& slot(uint64_t position) const {
    return static_cast<CqRingEntry*>(slots_)[position & mask_];
  }
  Completion& at(uint32_t index) { return storage_.completions[index & completions_mask_]; }

  [[nodiscard]] bool is_ready(uint64_t position) const {
    return is_ready(slot(position), position);
  }
  [[nodiscard]] bool is_ready(const CqRingEntry& entry, uint64_t position) const {
    // Pairs with the release in CqRing::publish().
    return entry.ready_lap.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(position >> storage_.order);
  }

  // Relaxed: only a hint.
  [[nodiscard]] bool is_claimed() const {
    return Claim::position(slot(head_).claim.load(std::memory_order_relaxed)) >= head_;
  }

  bool pass_over_head() {
    // Pairs with the release in CqRing::claim().
    const uint64_t claim = slot(head_).claim.load(std::memory_order_acquire);
    return Claim::position(claim) == head_ && ((claim & Claim::kVoid) || park(claim));
  }

  template <class Take>
  bool unpark(Take take) {
    const auto finished = [&](uint64_t claim) {
      if (!is_ready(Claim::position(claim))) return false;
      take(slot(Claim::position(claim)));
      release_parked(claim);
      return true;
    };
    const bool any = std::erase_if(parked_, finished) > 0;
    note_regularity();
    return any;
  }

  // Release: the slots have been read. Pairs with CqRing::has_room().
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
  os::Published<CqRingEntry*> slots_;
  os::Published<uint64_t> mask_;
  os::Published<uint64_t> head_;
  os::Published<uint32_t> count_;  // In the private queue, from `front_` on, with its holes.
  os::Published<bool> irregular_;  // A slot is parked, or `index_` must hear of each poll.
  uint32_t front_ = 0;
  uint32_t completions_mask_ = 0;
  uint64_t limit_ = 0;
  uint64_t lazy_limit_ = 0;
  uint64_t lazy_limit_due_ = 0;   // The limit past which it is raised.
  std::vector<uint64_t> parked_;  // Claims, oldest first.
  uint16_t arm_serial_ = 0;
  uint32_t cq_;
  uint32_t channel_;
  PurgeIndex index_;
};

}  // namespace hv::queue
