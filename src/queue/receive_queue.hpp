// A receive queue or an SRQ, as its owner sees it. Peers take from it through receive_list.hpp.
#pragma once

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "queue/receive_list.hpp"

namespace hv::queue {

// The caller serializes all calls.
class ReceiveQueue {
 public:
  // What the owner keeps of a descriptor, where no peer can change it.
  struct Shadow {
    enum class State : uint8_t { kFree, kPosted, kCompleted };

    uint64_t wr_id = 0;
    ibv_sge first_sge{};
    // The links of the free list; and of the posted descriptors, oldest first.
    uint16_t next = 0;
    uint16_t previous = 0;
    uint16_t link = 0;  // As the descriptor has it.
    uint16_t mark = 0;  // An observer's.
    State state = State::kFree;
  };

  struct Shape {
    uint32_t depth;
    uint32_t max_sge;
    uint32_t pd;
    uint32_t srq;
    bool exclusive;
  };

  ReceiveQueue(os::Segment& segment, const Shape& shape);

  [[nodiscard]] uint32_t offset() const { return header_.offset(); }
  [[nodiscard]] uint32_t wqes_offset() const { return descriptors_.offset(); }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] ReceiveHeader& header() const { return shared_; }

  // Why post() would not take the request.
  [[nodiscard]] Fault check(const ibv_recv_wr& wr) const {
    const auto sges = static_cast<uint32_t>(wr.num_sge);
    if (sges > shape_.max_sge) return {Reason::kPastLimit, "num_sge", sges, shape_.max_sge};
    if (free_ == spare_) return {Reason::kQueueFull, "receives", shape_.depth + 1, shape_.depth};
    return {};
  }

  void post(const ibv_recv_wr& wr, uint16_t mark = 0) {
    const uint16_t index = free_;
    Shadow& shadow = shadows_[index];
    free_ = shadow.next;
    shadow.wr_id = wr.wr_id;
    shadow.mark = mark;
    // Field by field, for the reason that Cqe::assign() gives.
    static constexpr ibv_sge kNone{};
    const volatile ibv_sge& first = wr.num_sge > 0 ? wr.sg_list[0] : kNone;
    shadow.first_sge = {first.addr, first.length, first.lkey};
    shadow.state = Shadow::State::kPosted;
    shadow.next = anchor();
    shadow.previous = shadows_[anchor()].previous;
    shadows_[shadow.previous].next = shadows_[anchor()].previous = index;

    ReceiveWqe& descriptor = list_->at(index);
    descriptor.num_sge = static_cast<uint16_t>(wr.num_sge);
    for (int i = 0; i < wr.num_sge; ++i) {
      SharedSge& sge = descriptor.sges()[i];
      sge.addr = wr.sg_list[i].addr;
      sge.length = wr.sg_list[i].length;
      sge.lkey = wr.sg_list[i].lkey;
    }
    header().next_ticket = next_ticket_ + 1;
    // The one store that publishes. Pairs with the acquire in ReceiveList::peek().
    descriptor.state.store(ReceiveWqe::posted(next_ticket_++), std::memory_order_release);
    upcoming_ = &list_->at(free_);
  }

  // A peer has read the next post's line last, and the lock after that post would wait for it. Call
  // this when there is time to spare. It needs no lock, but the queue must never be resized.
  void fetch_upcoming() const {
    if (ReceiveWqe* descriptor = upcoming_) descriptor->unused = 0;
  }

  // The same for the next few posts, under the lock. Stores in a row wait for their lines together.
  void fetch_free(size_t most) const {
    for (uint16_t index = free_; most-- > 0; index = shadows_[index].next) {
      list_->at(index).unused = 0;
      if (index == spare_) break;
    }
  }

  // True, once, if a requester has asked to be woken by a post.
  bool take_wanted() {
    if (!header().wanted) return false;
    header().wanted = 0;
    return true;
  }

  // Notes that a descriptor has a completion. Null if `index` names none that is posted.
  const Shadow* complete(uint16_t index) {
    if (index >= anchor() || shadows_[index].state != Shadow::State::kPosted) return nullptr;
    Shadow& shadow = shadows_[index];
    shadows_[shadow.previous].next = shadow.next;
    shadows_[shadow.next].previous = shadow.previous;
    shadow.state = Shadow::State::kCompleted;
    return &shadow;
  }

  // What a descriptor was posted with, until its release. Returns the mark.
  uint16_t recall(uint16_t index, Receive& receive) const {
    list_->read(index, receive);
    return shadows_[index].mark;
  }

  // Returns a completed descriptor, in any order. It becomes the spare, behind the old one, so the
  // free list is never without a link.
  void release(uint16_t index) {
    shadows_[index].state = Shadow::State::kFree;
    Shadow& last = shadows_[spare_];
    last.next = index;
    // Receives that are polled in order keep their links, and the line may be in a peer's cache.
    if (std::exchange(last.link, index) != index) list_->at(spare_).next = index;
    spare_ = index;
  }

  // Completes every posted descriptor, oldest first. No consumer may be at work.
  template <class Withdrawn>
  void withdraw(Withdrawn withdrawn) {
    while (shadows_[anchor()].next != anchor()) {
      const uint16_t index = shadows_[anchor()].next;
      withdrawn(index, complete(index)->wr_id);
    }
    // Relaxed: consumers learn of it through the QP's state.
    header().cursor.store(next_ticket_ << 16 | free_, std::memory_order_relaxed);
  }

  // Posts anew what was taken and will never complete. `lost` picks those by token and QP tag.
  void repost(const std::function<bool(Token, uint32_t)>& lost);

  // Keeps consumers away. Pairs with ReceiveList::closed().
  void close(bool closed) { header().closed.store(closed, std::memory_order_seq_cst); }
  // No consumer may be at work, and each needs a new view. Descriptors keep their indexes.
  void resize(os::Segment& segment, uint32_t depth);

 private:
  // The shadow that closes the ring of posted ones.
  [[nodiscard]] uint16_t anchor() const { return anchor_; }
  void grow(os::Segment& segment, uint32_t descriptors);
  ReceiveList describe(os::SegmentView segment);

  Shape shape_;
  os::Segment::Block header_;
  ReceiveHeader& shared_ = *header_.as<ReceiveHeader>();
  os::Segment::Block descriptors_;
  std::optional<ReceiveList> list_;
  std::vector<Shadow> shadows_;
  os::Relaxed<ReceiveWqe*> upcoming_;
  uint64_t next_ticket_ = 0;
  uint16_t free_ = 0;
  uint16_t spare_;
  uint16_t anchor_;
};

}  // namespace hv::queue
