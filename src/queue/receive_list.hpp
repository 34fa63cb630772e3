// Pre-linked receives: the shared half of a receive queue or an SRQ.
//
// The WQEs form one list: from the cursor the posted WQEs, then the free WQEs, then one spare. A
// WQE is linked to the next before it can be posted, so posting is one store, and a peer may follow
// the link at any moment. Each post has a *ticket*, which counts up and tells this use of a WQE
// from any other. tests/model checks this protocol.
#pragma once

#include <infiniband/verbs.h>

#include "base/limits.hpp"
#include "queue/cq_ring.hpp"

namespace hv::queue {

struct SharedSge {
  os::Relaxed<uint64_t> addr;
  os::Relaxed<uint32_t> length;
  os::Relaxed<uint32_t> lkey;
};

// A receive WQE in the owner's segment. Its SGEs follow it in memory.
struct ReceiveWqe {
  static constexpr uint64_t kTaken = 1;

  // A WQE's state word has its ticket and, once the WQE is taken, the taker's token and QP tag.
  static uint64_t posted(uint64_t ticket) { return ticket << 30 | 2; }
  static uint64_t taken(uint64_t ticket, Token token, uint32_t qp_tag) {
    return posted(ticket) | qp_tag << 14 | token << 2 | kTaken;
  }
  static bool has_ticket(uint64_t state, uint64_t ticket) {
    return (state & ~uint64_t{0x3ffffffd}) == posted(ticket);
  }
  static Token token(uint64_t state) { return (state >> 2) % kTokens; }
  static uint32_t qp_tag(uint64_t state) { return (state >> 14) % (1 << 16); }

  // A WQE takes whole cache lines, so that posting one does not disturb the reader of another.
  static constexpr size_t stride(uint32_t max_sge) {
    return (sizeof(ReceiveWqe) + max_sge * sizeof(SharedSge) + 63) / 64 * 64;
  }
  SharedSge* sges() { return reinterpret_cast<SharedSge*>(this + 1); }

  std::atomic<uint64_t> state;
  os::Relaxed<uint16_t> next;
  os::Relaxed<uint16_t> num_sge;
  os::Relaxed<uint8_t> unused;  // Stored to only to fetch the cache line.
};
static_assert(kTokens << 2 == 1 << 14, "a state and a claim have 12 bits for a token");
static_assert((ReceiveWqe::stride(kMaxSge) << 16) <= os::kLongestArray);

// A receive queue's shared state, in its owner's segment.
struct ReceiveHeader {
  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> wqes;
  os::Relaxed<uint32_t> depth;
  os::Relaxed<uint32_t> max_sge;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint32_t> srq;        // The SRQ's handle, or 0.
  os::Relaxed<uint32_t> srq_limit;  // 0 while not armed.
  os::Relaxed<uint8_t> below_limit;
  os::Relaxed<uint8_t> exclusive;  // Only one requester ever takes from the queue.
  os::Relaxed<uint8_t> wanted;     // A requester sleeps until something is posted.
  std::atomic<uint8_t> closed;     // While an SRQ is resized.

  // The ticket and index of the next WQE to take.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> cursor;
  alignas(os::kCacheLinePair) os::Relaxed<uint64_t> next_ticket;
};

// Names one post of one WQE.
struct Cursor {
  [[nodiscard]] uint16_t index() const { return static_cast<uint16_t>(cursor); }
  [[nodiscard]] uint64_t ticket() const { return cursor >> 16; }

  uint64_t cursor;
};

// A posted receive, copied out of shared memory.
struct Receive : Cursor {
  uint32_t num_sge;
  std::array<ibv_sge, kMaxSge> sges;
};

// A receive queue as a consumer sees it: a requester, or the wire's responder. Consumers need no
// lock, but each holds a hazard pointer to a QP that uses the queue.
class ReceiveList {
 public:
  // Each failed try is another consumer's success, so only damaged memory gets this far.
  static constexpr unsigned kMaxTries = 1U << 20;

  ReceiveList(os::SegmentView segment, uint32_t offset)
      : header_(*segment.at<ReceiveHeader>(offset)),
        wqes_(reinterpret_cast<std::byte*>(segment.at<ReceiveWqe>(header_.wqes))),
        max_sge_(std::min<uint32_t>(header_.max_sge, kMaxSge)),
        stride_(ReceiveWqe::stride(max_sge_)) {}

  // True while the SRQ is being resized; ask before making a view. Seq_cst: either the consumer
  // sees this, or the resize waits for its hazard pointer. Pairs with ReceiveQueue::close().
  static bool closed(os::SegmentView segment, uint32_t offset) {
    return segment.at<ReceiveHeader>(offset)->closed.load(std::memory_order_seq_cst);
  }

  [[nodiscard]] ReceiveHeader& header() const { return header_; }
  [[nodiscard]] ReceiveWqe& at(uint16_t index) const {
    return *reinterpret_cast<ReceiveWqe*>(wqes_ + index * stride_);
  }

  void read(uint16_t index, Receive& receive) const {
    ReceiveWqe& wqe = at(index);
    receive.num_sge = std::min<uint32_t>(wqe.num_sge, max_sge_);
    for (uint32_t i = 0; i < receive.num_sge; ++i) {
      const SharedSge& sge = wqe.sges()[i];
      receive.sges[i] = {sge.addr, sge.length, sge.lkey};
    }
  }

  // As peek(), but reads only the first SGE, which is empty if there is none, and gives up if
  // another consumer has taken the WQE.
  bool peek_first(Cursor& next, ibv_sge& sge, uint16_t& link) const {
    // The orderings are those of peek().
    next.cursor = header_.cursor.load(std::memory_order_acquire);
    ReceiveWqe& wqe = at(next.index());
    if (wqe.state.load(std::memory_order_acquire) != ReceiveWqe::posted(next.ticket()))
      return false;
    const SharedSge& first = *wqe.sges();
    sge = {first.addr, first.length, first.lkey};
    link = wqe.next;
    return true;
  }

  // Reads the oldest posted receive, if there is one. What it read counts only if take() succeeds.
  bool peek(Receive& receive) const {
    for (unsigned tries = 0; tries < kMaxTries; ++tries) {
      // Acquire: the states of the WQEs before the cursor. Pairs with the release in advance().
      receive.cursor = header_.cursor.load(std::memory_order_acquire);
      ReceiveWqe& wqe = at(receive.index());
      // Acquire: the WQE's SGEs. Pairs with the release in ReceiveQueue::post().
      const uint64_t state = wqe.state.load(std::memory_order_acquire);
      if (state == ReceiveWqe::posted(receive.ticket())) [[likely]] {
        read(receive.index(), receive);
        return true;
      }
      if (ReceiveWqe::has_ticket(state, receive.ticket())) {
        advance(receive);  // The WQE's taker has not moved the cursor yet, and may have died.
      } else if (header_.cursor.load(std::memory_order_relaxed) == receive.cursor) {
        break;
      }
    }
    return false;
  }

  // take() for an exclusive list. `next` is the WQE's link, which the caller has read before it
  // published the CQE, after which the owner may relink the WQE.
  void take_alone(Cursor receive, uint16_t next) const {
    // Relaxed: the one consumer orders its own calls, and the owner reads this only at a flush.
    header_.cursor.store((receive.cursor | 0xffff) + 1 + next, std::memory_order_relaxed);
    const std::byte* upcoming = wqes_ + next * stride_;
    __builtin_prefetch(upcoming);
    __builtin_prefetch(upcoming + kAhead * stride_);  // Right if they are polled in order.
  }

  // Takes the WQE that peek() read. False if another consumer was faster.
  [[nodiscard]] bool take(Cursor receive, Token token, uint32_t qp_tag) const {
    ReceiveWqe& wqe = at(receive.index());
    const uint16_t next = wqe.next;
    if (header_.exclusive) return take_alone(receive, next), true;
    uint64_t posted = ReceiveWqe::posted(receive.ticket());
    const uint64_t taken = ReceiveWqe::taken(receive.ticket(), token, qp_tag);
    // Acquire: as in peek(). Release: keeps peek()'s reads of the SGEs before the WQE can be
    // reused.
    if (!wqe.state.compare_exchange_strong(posted, taken, std::memory_order_acq_rel)) return false;
    advance(receive);
    __builtin_prefetch(&at(next));
    __builtin_prefetch(&at(next + kAhead));  // Right if they are polled in order.
    return true;
  }

  // After take(): true if the owner should hear that the SRQ has fallen below its limit.
  [[nodiscard]] bool crossed_limit(Cursor taken) const {
    const uint32_t limit = header_.srq_limit;
    if (limit == 0 || header_.next_ticket - taken.ticket() - 1 >= limit) return false;
    header_.below_limit = 1;
    return true;
  }

 private:
  void advance(Cursor from) const {
    // If the WQE has been reused, its link is stale, but then the cursor has moved too.
    uint64_t expected = from.cursor;
    const uint64_t next = (from.ticket() + 1) << 16 | at(from.index()).next;
    // Release: the taken state of the WQE. Pairs with the acquire in peek().
    header_.cursor.compare_exchange_strong(expected, next, std::memory_order_acq_rel);
  }

  ReceiveHeader& header_;
  std::byte* wqes_;
  uint32_t max_sge_;
  size_t stride_;
};

}  // namespace hv::queue
