// A completion ring with no spare entry, as its owner sees it.
//
// Peers write to the shared ring (cq_ring.hpp). The owner's own completions stay off those lines,
// in a private queue, to which absorb() also moves the shared ring's entries. That queue is the one
// order in which completions are polled, and the ring's size bounds both parts together.
#pragma once

#include <memory>
#include <vector>

#include "queue/cq_ring.hpp"

namespace hv::queue {

struct Completion {
  uint64_t wr_id;
  uint32_t send_count;  // For a send: how many of its QP's requests polling it retires.
  bool receive;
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
  [[nodiscard]] uint32_t slots_offset() const { return storage_.slots.offset(); }
  [[nodiscard]] uint32_t size() const { return mask_ + 1; }
  [[nodiscard]] uint32_t capacity() const { return storage_.capacity; }
  [[nodiscard]] uint32_t count() const { return back_ - front_; }
  [[nodiscard]] bool overrun() const { return header().overrun; }

  // True if there is nothing to poll. It takes no lock, so a polling thread starves no poster.
  [[nodiscard]] bool idle() const {
    const uint64_t head = idle_at_;
    return head != 0 && Claim::position(slot(head).claim.load(std::memory_order_relaxed)) < head;
  }

  // Adds one of the owner's completions. False if that overruns the ring.
  bool push(const Completion& completion) {
    // Positions are claimed in order, so this one is taken only if the shared ring fills the rest.
    const uint64_t last = head_ + capacity() - count() - 1;
    if (count() >= capacity() || overrun() ||
        Claim::position(slot(last).claim.load(std::memory_order_relaxed)) == last) [[unlikely]] {
      header().overrun = 1;
      return false;
    }
    Completion& added = at(back_++);
    added.wr_id = completion.wr_id;
    added.send_count = completion.send_count;
    added.receive = completion.receive;
    added.cqe.assign(completion.cqe);
    publish_limit();
    return true;
  }

  // Has producers give the time with each entry. Call it before there are any.
  void ask_for_stamps() { header().stamped = 1; }
  // Of the completion that was pushed last.
  void stamp(uint64_t ticks) { at(back_ - 1).ticks = ticks; }

  // Moves up to `most` entries out of the shared ring. `accept(slot, completion)` makes the
  // completion of one, or returns false to drop it.
  template <class Accept>
  void absorb(size_t most, Accept accept) {
    const auto take = [&](const Slot& entry) {
      if (count() < 2 * size() && accept(entry, at(back_))) ++back_;
    };
    for (const uint64_t end = head_ + size(); head_ < end && most > 0; ++head_) {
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

  // Hands the oldest completions, up to `most`, to `deliver`.
  template <class Deliver>
  size_t pop(size_t most, Deliver deliver) {
    const size_t popped = std::min<size_t>(most, count());
    for (size_t i = 0; i < popped; ++i) deliver(at(front_++));
    if (count() == 0) front_ = back_ = 0;  // Keeps to the lines that are in the cache.
    publish_limit();
    return popped;
  }

  // absorb() and pop() in one. Entries that nothing waits in front of skip the private queue.
  template <class Accept, class Deliver>
  size_t poll(size_t most, Accept accept, Deliver deliver) {
    size_t polled = 0;
    if (idle_at_ != 0) {
      for (const uint64_t end = head_ + size(); polled < most && head_ < end && is_ready(head_);
           ++head_) {
        if (polled > 0) __builtin_prefetch(&slot(head_ + kAhead));  // We are behind a stream.
        if (Completion completion; accept(slot(head_), completion)) deliver(completion), ++polled;
      }
      publish_limit();
      if (polled == most || idle()) [[likely]]
        return polled;
    }
    absorb(most - polled, accept);
    return polled + pop(most - polled, deliver);
  }

  // The absorbed completion that has `place` others before it.
  const Completion& peek(uint32_t place) { return at(front_ + place); }
  // Lets it overtake, up to place `to`.
  void promote(uint32_t place, uint32_t to) {
    for (; place > to; --place) std::swap(at(front_ + place), at(front_ + place - 1));
  }

  // Removes the absorbed completions that `unwanted` picks, and keeps the others in order.
  template <class Unwanted>
  void purge(Unwanted unwanted) {
    uint32_t kept = front_;
    for (uint32_t i = front_; i != back_; ++i) {
      if (!unwanted(at(i))) at(kept++) = at(i);
    }
    back_ = kept;
    publish_limit();
  }

  // Frees the slots that a dead producer had claimed. Absorb everything before and after.
  void forget(Token token);

  // Relaxed, as in CqRing::wake(). Any thread may ask.
  [[nodiscard]] Arming arming() const { return header().arming.load(std::memory_order_relaxed); }
  // False if a sender has changed it since it was `seen`.
  bool change_arming(Arming seen, Arm next) {
    return header().arming.compare_exchange_strong(seen, seen.in(next), std::memory_order_relaxed);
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
  [[nodiscard]] CqHeader& header() const { return *header_; }
  [[nodiscard]] Slot& slot(uint64_t position) const { return slots_[position & mask_]; }
  Completion& at(uint32_t index) { return storage_.completions[index & (2 * size() - 1)]; }

  [[nodiscard]] bool is_ready(uint64_t position) const {
    // Pairs with the release in CqRing::publish().
    return slot(position).ready_lap.load(std::memory_order_acquire) ==
           static_cast<uint32_t>(position >> storage_.order);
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
    return std::erase_if(parked_, finished) > 0;
  }

  void publish_limit() {
    // Releases pair with CqRing::has_room().
    const uint64_t limit = head_ + capacity() - count();
    if (limit < lazy_limit_ || limit - lazy_limit_ > size() / 2) {
      lazy_limit_ = limit - std::min<uint64_t>(limit, size() / 4);
      header().lazy_limit.store(lazy_limit_, std::memory_order_release);
    }
    header().limit.store(limit, std::memory_order_release);
    idle_at_ = count() == 0 && parked_.empty() ? head_ : 0;
  }

  void open_ring();
  bool park(uint64_t claim);
  void release_parked(uint64_t claim);

  Storage storage_;
  os::Relaxed<CqHeader*> header_;
  os::Relaxed<Slot*> slots_;
  os::Relaxed<uint32_t> mask_;
  os::Relaxed<uint64_t> idle_at_;  // The head while nothing else waits, or 0.
  uint64_t head_ = 0;
  uint64_t lazy_limit_ = 0;
  uint32_t front_ = 0;
  uint32_t back_ = 0;
  std::vector<uint64_t> parked_;  // Claims, oldest first.
  uint16_t arm_serial_ = 0;
  uint32_t cq_;
  uint32_t channel_;
};

}  // namespace hv::queue
