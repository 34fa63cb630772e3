// A receive queue or an SRQ, as its owner sees it. Peers take from it through receive_list.hpp.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <cassert>
#include "base/fault.hpp"
#include "queue/receive_list.hpp"

namespace hv::queue {

// The receive lock of the QP or SRQ guards it, but for fetch_upcoming().
class ReceiveQueue {
 public:
  // The owner's private copy of a WQE, with the wr_id. No peer can change it.
  struct PostedWr {
    enum class State : uint8_t { kFree, kPosted, kCompleted };

    uint64_t wr_id = 0;
    ibv_sge first_sge{};
    uint16_t link = 0;  // A copy of ReceiveWqe::next.
    uint16_t mark = 0;  // Set by an observer: the checker keeps the post's call site here.
    State state = State::kFree;
  };

  // The queue's attributes, which ReceiveHeader repeats for peers.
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

  // Why post() could not take the WR, if there is a reason.
  [[nodiscard]] Fault check(const ibv_recv_wr& wr) const {
    const auto sges = static_cast<uint32_t>(wr.num_sge);
    if (sges > shape_.max_sge) return {Reason::kPastLimit, "num_sge", sges, shape_.max_sge};
    if (is_full()) return {Reason::kQueueFull, "receives", shape_.depth + 1, shape_.depth};
    return {};
  }

  [[nodiscard]] bool is_full() const { return free_ == spare_; }
  // The index of the WQE that post() will fill.
  [[nodiscard]] uint16_t next_wqe() const { return free_; }

  // Posts a WR that check() has passed. The caller may set the result's `mark`.
  PostedWr& post(uint64_t wr_id, std::span<const ibv_sge> sges) {
    assert(!is_full() && posted_wrs_[free_].state == PostedWr::State::kFree);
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
    // Release: the WQE's SGEs. This one store posts the WQE. Pairs with ReceiveList::peek().
    wqe.state.store(ReceiveWqe::posted(ticket), std::memory_order_release);
    upcoming_ = &list_->at(free_ = posted.link);
    return posted;
  }

  // Fetches the next free WQE's cache line from the peer that read it last, so that the next post
  // need not wait for it. It needs no lock, but is only for a queue that is never resized.
  void fetch_upcoming() const { upcoming_.peek()->unused = 0; }

  // Fetches the next few free WQEs. Consecutive stores wait for their cache lines together.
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
  // Notes that a posted WQE has got its completion.
  void complete(PostedWr& posted) {
    assert(posted.state == PostedWr::State::kPosted);
    posted.state = PostedWr::State::kCompleted;
    ++completed_;
  }

  // Reads a WQE's SGEs, which are valid until its release. Returns its mark.
  uint16_t recall(uint16_t index, Receive& receive) const {
    list_->read(index, receive);
    return posted_wrs_[index].mark;
  }

  // Frees a completed WQE; they may come back in any order. The WQE becomes the spare, behind the
  // old spare, so every free WQE has a link.
  void release(uint16_t index) {
    posted_wrs_[index].state = PostedWr::State::kFree;
    // WQEs that are polled in order keep their links. Skip the store then, since the cache line may
    // be with a peer.
    if (uint16_t& link = posted_wrs_[spare_].link; link != index) [[unlikely]]
      list_->at(spare_).next = link = index;
    spare_ = index;
  }

  // Completes every posted WQE, oldest first. No consumer may be at work.
  void withdraw(const std::function<void(uint16_t index, uint64_t wr_id)>& withdrawn);

  // Posts again the WQEs that were taken and will never complete. `lost` picks them by their
  // taker's token and QP tag.
  void repost(const std::function<bool(Token, uint32_t)>& lost);

  // Keeps consumers away during a resize. Seq_cst: pairs with ReceiveList::closed().
  void close(bool closed) { header().closed.store(closed, std::memory_order_seq_cst); }
  // Changes the depth while the queue is closed. WQEs keep their indexes, but consumers need new
  // views.
  void resize(os::Segment& segment, uint32_t depth);

 private:
  // True if a consumer has taken a WQE that has no completion.
  [[nodiscard]] bool any_in_use() const;
  // The posted WQEs whose state is `wanted`, oldest first. It reads every WQE.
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
  uint16_t count_;  // How many WQEs there are, the spare included.
};

}  // namespace hv::queue
