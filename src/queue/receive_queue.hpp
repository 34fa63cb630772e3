// A receive queue or an SRQ, as its owner sees it. Peers take from it through receive_list.hpp.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "base/fault.hpp"
#include "queue/receive_list.hpp"

namespace hv::queue {

// The caller serializes all calls.
class ReceiveQueue {
 public:
  // What the owner keeps of a WQE, where no peer can change it.
  struct PostedWr {
    enum class State : uint8_t { kFree, kPosted, kCompleted };

    uint64_t wr_id = 0;
    ibv_sge first_sge{};
    uint16_t link = 0;  // As the WQE has it.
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
  [[nodiscard]] uint32_t wqes_offset() const { return wqes_.offset(); }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] ReceiveHeader& header() const { return shared_; }

  // Why post() would not take the request.
  [[nodiscard]] Fault check(const ibv_recv_wr& wr) const {
    const auto sges = static_cast<uint32_t>(wr.num_sge);
    if (sges > shape_.max_sge) return {Reason::kPastLimit, "num_sge", sges, shape_.max_sge};
    if (is_full()) return {Reason::kQueueFull, "receives", shape_.depth + 1, shape_.depth};
    return {};
  }

  [[nodiscard]] bool is_full() const { return free_ == spare_; }

  // Returns the shadow, whose mark is the caller's to set.
  PostedWr& post(uint64_t wr_id, std::span<const ibv_sge> sges) {
    PostedWr& posted = posted_wrs_[free_];
    ReceiveWqe& wqe = *static_cast<ReceiveWqe*>(upcoming_);
    posted.wr_id = wr_id;
    posted.state = PostedWr::State::kPosted;
    if (sges.empty()) wqe.sges()->length = posted.first_sge.length = 0;
    for (size_t i = 0; i < sges.size(); ++i) {
      // Field by field, for the reason that Cqe::assign() gives.
      const volatile ibv_sge& given = sges[i];
      const uint64_t address = given.addr;
      const uint32_t length = given.length;
      const uint32_t lkey = given.lkey;
      if (i == 0) posted.first_sge = {address, length, lkey};
      SharedSge& sge = wqe.sges()[i];
      sge.addr = address;
      sge.length = length;
      sge.lkey = lkey;
    }
    wqe.num_sge = static_cast<uint16_t>(sges.size());
    const uint64_t ticket = next_ticket_;
    header().next_ticket = next_ticket_ = ticket + 1;
    // The one store that publishes. Pairs with the acquire in ReceiveList::peek().
    wqe.state.store(ReceiveWqe::posted(ticket), std::memory_order_release);
    upcoming_ = &list_->at(free_ = posted.link);
    return posted;
  }

  // A peer has read the next post's line last, and the lock after that post would wait for it. Call
  // this when there is time to spare. It needs no lock, but the queue must never be resized.
  void fetch_upcoming() const { upcoming_.peek()->unused = 0; }

  // The same for the next few posts, under the lock. Stores in a row wait for their lines together.
  void fetch_free(size_t most) const {
    for (uint16_t index = free_; most-- > 0; index = posted_wrs_[index].link) {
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

  // Null if `index` names no WQE that is posted.
  PostedWr* find(uint16_t index) {
    return index < count_ && posted_wrs_[index].state == PostedWr::State::kPosted
               ? &posted_wrs_[index]
               : nullptr;
  }
  // Notes that such a WQE has a completion.
  void complete(PostedWr& posted) {
    posted.state = PostedWr::State::kCompleted;
    ++completed_;
  }

  // What a WQE was posted with, until its release. Returns the mark.
  uint16_t recall(uint16_t index, Receive& receive) const {
    list_->read(index, receive);
    return posted_wrs_[index].mark;
  }

  // Returns a completed WQE, in any order. It becomes the spare, behind the old one, so the
  // free list is never without a link.
  void release(uint16_t index) {
    posted_wrs_[index].state = PostedWr::State::kFree;
    // Receives that are polled in order keep their links, and the line may be in a peer's cache.
    if (uint16_t& link = posted_wrs_[spare_].link; link != index) [[unlikely]]
      list_->at(spare_).next = link = index;
    spare_ = index;
  }

  // Completes every posted WQE, oldest first. No consumer may be at work.
  void withdraw(const std::function<void(uint16_t index, uint64_t wr_id)>& withdrawn);

  // Posts anew what was taken and will never complete. `lost` picks those by token and QP tag.
  void repost(const std::function<bool(Token, uint32_t)>& lost);

  // Keeps consumers away. Pairs with ReceiveList::closed().
  void close(bool closed) { header().closed.store(closed, std::memory_order_seq_cst); }
  // No consumer may be at work, and each needs a new view. WQEs keep their indexes.
  void resize(os::Segment& segment, uint32_t depth);

 private:
  // True if a consumer has taken a WQE that has no completion.
  [[nodiscard]] bool any_in_use() const;
  // Those that are posted and `wanted`, oldest first. It looks at every WQE.
  std::vector<uint16_t> search(const std::function<bool(uint64_t state)>& wanted);
  void grow(os::Segment& segment, uint32_t count);
  ReceiveList describe(os::SegmentView segment);

  Shape shape_;
  os::Segment::Block header_;
  ReceiveHeader& shared_ = *header_.as<ReceiveHeader>();
  os::Segment::Block wqes_;
  std::optional<ReceiveList> list_;
  std::vector<PostedWr> posted_wrs_;
  os::Published<ReceiveWqe*> upcoming_;  // The first free WQE.
  uint64_t next_ticket_ = 0;
  uint64_t completed_ = 0;
  uint16_t free_ = 0;
  uint16_t spare_;
  uint16_t count_;  // Of WQEs, the spare included.
};

}  // namespace hv::queue
