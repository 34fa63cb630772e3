// The shared half of a CQ: the ring into which peers write receive CQEs.
//
// A position only grows. Its low bits name an entry, and its high bits are the lap, which is an
// adapter's owner bit made wider: an entry is full while it shows the reader's lap, so no entry is
// kept spare. A producer claims a position, fills the entry, and marks it ready. It may stop or die
// in between, so nobody waits for it: the owner *parks* the entry and reads on, and producers on
// later laps skip a parked entry, which makes their position *void*. tests/model checks this
// protocol.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <span>

#include <cassert>
#include "base/fault.hpp"
#include "os/atomic.hpp"
#include "os/segment.hpp"
#include "queue/arming.hpp"

namespace hv::queue {

// A small number by which a queue's owner knows one peer. It marks what that peer has claimed, so
// that the owner can clear up after its death.
using Token = uint32_t;
constexpr Token kTokens = 1 << 12;

constexpr unsigned kMaxCqOrder = 22;
constexpr size_t kMaxInlinePayload = 32;
// How many entries ahead a stream of messages prefetches.
constexpr unsigned kAhead = 8;

// The fields of a work completion that do not come from the WR.
struct Cqe {
  // Our own flags, in the bits that IBV_WC_GRH, IBV_WC_WITH_IMM and IBV_WC_WITH_INV leave free.
  static constexpr uint8_t kXrc = 0x10;  // `src_qp` is the XRC QP that passed the message on.
  static constexpr uint8_t kSolicited = 0x20;
  // Scatter-to-CQE: the payload is in the ring entry, or in a cell that the entry names.
  static constexpr uint8_t kInline = 0x40;
  static constexpr uint8_t kInCell = 0x04;
  static constexpr uint8_t kIpv4 = 0x80;

  // Copies field by field. A plain copy uses wide loads, which stall on the narrow stores that have
  // just written a fresh CQE.
  void assign(const Cqe& from) {
    byte_len = from.byte_len;
    imm_data = from.imm_data;
    src_qp = from.src_qp;
    qp_tag = from.qp_tag;
    wqe = from.wqe;
    status = from.status;
    opcode = from.opcode;
    flags = from.flags;
    reason = from.reason;
  }

  uint32_t byte_len;
  uint32_t imm_data;
  uint32_t src_qp;
  uint16_t qp_tag;  // The QP's index, and above it the incarnation that a peer found.
  uint16_t wqe;
  uint8_t status;
  uint8_t opcode;
  uint8_t flags;
  Reason reason;
};

// The layout of an entry's claim word: a position, its producer's token, and two flags.
struct Claim {
  static constexpr uint64_t kParked = 1;  // A late producer may still write to the entry.
  static constexpr uint64_t kVoid = 2;    // The position was passed over, and has no entry.

  static uint64_t of(uint64_t position, Token token) { return position << 14 | token << 2; }
  static uint64_t position(uint64_t claim) { return claim >> 14; }
  static Token token(uint64_t claim) { return (claim >> 2) % kTokens; }
};

// A CQE and a short payload, in one cache line.
struct alignas(64) CqRingEntry {
  std::atomic<uint64_t> claim;
  std::atomic<uint32_t> ready_lap;
  Cqe cqe;
  // The payload itself; or the time of completion, and at kCellAt the name of the payload's cell.
  static constexpr size_t kCellAt = 8;
  std::array<std::byte, kMaxInlinePayload> payload;
};
static_assert(sizeof(CqRingEntry) == 64 &&
              (sizeof(CqRingEntry) << kMaxCqOrder) <= os::kLongestArray);

// A CQ's shared state, in its owner's segment. Fields with different writers have their own cache
// lines.
struct CqHeader {
  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> entries;
  os::Relaxed<uint32_t> order;
  os::Relaxed<uint32_t> cq;
  os::Relaxed<uint32_t> channel;  // A number that no other channel of the owner has had, or 0.
  os::Relaxed<uint8_t> stamped;   // Each entry's payload begins with the time of its completion.
  os::Relaxed<uint8_t> overrun;
  std::atomic<uint8_t> closed;  // While the CQ is resized.
  // Never above `limit`, and seldom written, so that producers keep this line in their caches.
  std::atomic<uint64_t> lazy_limit;

  // The first position that would overrun the CQ.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> limit;
  // The position at which producers try first. It may lag behind the real tail.
  alignas(os::kCacheLinePair) os::Relaxed<uint64_t> tail;
  alignas(os::kCacheLinePair) std::atomic<Arming> arming;
  os::Relaxed<Arming> woken_for;  // The last arming for which a sender has woken the owner.
};

// A CQ ring as a producer sees it. Any number of processes and threads may produce at once, with no
// lock; each holds a hazard pointer to a QP that completes here.
class CqRing {
 public:
  CqRing(os::SegmentView segment, uint32_t offset)
      : header_(*segment.at<CqHeader>(offset)),
        entries_(segment.at<CqRingEntry>(header_.entries)),
        order_(std::min<uint32_t>(header_.order, kMaxCqOrder)),
        mask_((uint64_t{1} << order_) - 1),
        lap_(Claim::of(mask_ + 1, 0)) {}

  [[nodiscard]] uint32_t cq() const { return header_.cq; }
  [[nodiscard]] uint32_t channel() const { return header_.channel; }
  [[nodiscard]] bool stamped() const { return header_.stamped; }
  // Seq_cst: either the producer sees the ring closed, or the resize waits for the producer's
  // hazard pointer. Pairs with CompletionRing::close().
  [[nodiscard]] bool closed() const { return header_.closed.load(std::memory_order_seq_cst); }

  // An entry that a producer has claimed. `entry` is null if the claim failed.
  struct Place {
    CqRingEntry* entry = nullptr;
    uint64_t position = 0;
  };

  // Prefetches the next entry, whose cache line is with the polling owner, so that the transfer
  // overlaps the caller's checks.
  void prepare_claim() const { os::prefetch_for_write(&entries_[header_.tail & mask_]); }

  // Prefetches the arming word, for wake().
  void prepare_wake() const { os::prefetch_for_write(&header_.arming); }

  // Claims an entry in one try, which succeeds for a lone producer that is well within the limit.
  Place try_claim(Token token) {
    const uint64_t position = header_.tail;
    CqRingEntry& entry = entries_[position & mask_];
    const uint64_t mine = Claim::of(position, token);
    uint64_t seen = mine - lap_;
    // The orderings are those of has_room() and claim().
    if (header_.overrun || position >= header_.lazy_limit.load(std::memory_order_acquire) ||
        !entry.claim.compare_exchange_strong(seen, mine, std::memory_order_acq_rel)) [[unlikely]]
      return {};
    header_.tail = position + 1;
    return {&entry, position};
  }

  // Claims the next entry, or gives none if the CQ has overrun.
  Place claim(Token token) {
    const uint64_t size = mask_ + 1;
    uint64_t position = header_.tail;
    // Guess the claim that a lone producer would have left on the last lap. Reading the word first
    // would transfer its cache line twice.
    uint64_t seen = Claim::of(position - size, token);
    for (unsigned tries = 0; tries < kMaxTries && has_room(position); ++tries) {
      CqRingEntry& entry = entries_[position & mask_];
      const bool parked = seen & Claim::kParked;
      const uint64_t mine =
          Claim::of(position, token) | (parked ? Claim::kParked | Claim::kVoid : 0);
      // Acquire: the owner has read the entry; pairs with CompletionRing::release_parked().
      // Release: our earlier entries; pairs with CompletionRing::pass_over_head().
      if (entry.claim.compare_exchange_strong(seen, mine, std::memory_order_acq_rel)) {
        header_.tail = position + 1;
        if (!parked) return {&entry, position};
        seen = mine;
      }
      if (Claim::position(seen) >= position) {
        position = Claim::position(seen) + 1;
        seen = Claim::of(position - size, token);
      }
    }
    header_.overrun = 1;
    return {};
  }

  void publish(Place place) const {
    // Release: the CQE and its payload. Pairs with the acquire in CompletionRing::is_ready().
    place.entry->ready_lap.store(static_cast<uint32_t>(place.position >> order_),
                                 std::memory_order_release);
  }

  // claim() and publish(), with `fill(payload)` in between. The owner polls the entry's cache line,
  // so the caller prepares everything first, and the line is written in one burst.
  template <class Fill>
  Place push(Token token, const Cqe& cqe, Fill fill) {
    const Place place = claim(token);
    if (!place.entry) [[unlikely]]
      return place;
    place.entry->cqe.assign(cqe);
    fill(place.entry->payload.data());
    publish(place);
    return place;
  }

  // Fetches the cache lines of later entries for writing, after publish(), so that a stream does
  // not wait for each in turn. Plain stores fetch several lines at once, which prefetches on AMD do
  // not. The stores change nothing, whoever owns the entries: a QP number's top byte is always 0.
  [[gnu::no_sanitize_thread]] void fetch_ahead(Place place) const {
    // Skip entries that the owner has yet to read. Relaxed: a stale limit only costs speed.
    if (place.position % kAhead != 0 ||
        header_.tail + 2 * kAhead > header_.lazy_limit.load(std::memory_order_relaxed))
      return;
    for (size_t ahead = kAhead; ahead < 2 * kAhead; ++ahead) {
      Cqe& cqe = entries_[(place.position + ahead) & mask_].cqe;
      reinterpret_cast<volatile uint8_t*>(
          &cqe.src_qp)[std::endian::native == std::endian::little ? 3 : 0] = 0;
    }
  }

  // Raises the CQ's event, if it is due, after publish() on a CQ that has a channel. If
  // `can_signal()`, `signal(bit)` adds to the channel's eventfd. Otherwise `wake_up()` asks the
  // owner to raise the event.
  template <class CanSignal, class Signal, class WakeUp>
  void wake(Place place, bool solicited, CanSignal can_signal, Signal signal, WakeUp wake_up) {
    // Pairs with the fence in CompletionRing::arm(): either the owner sees our CQE after arming, or
    // we see the CQ armed.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    // Relaxed: the word guards nothing but itself, and the eventfd orders the rest.
    Arming seen = header_.arming.load(std::memory_order_relaxed);
    const auto due = [&] {
      return seen.wants(solicited) && !seen.follows(static_cast<uint32_t>(place.position));
    };
    if (due() && seen.bit != 0 && can_signal()) {
      Arming firing = seen.in(Arm::kFiring);
      if (header_.arming.compare_exchange_strong(seen, firing, std::memory_order_relaxed)) {
        signal(firing.bit);
        header_.arming.compare_exchange_strong(firing, firing.in(Arm::kFired),
                                               std::memory_order_relaxed);
        return;
      }
    }
    if ((!due() && seen.state != Arm::kFiring) || Arming(header_.woken_for) == seen) return;
    wake_up();
    // Last, or our death just before the wake-up would silence other senders.
    header_.woken_for = seen;
  }

 private:
  // Each failed try is another producer's success, so only damaged memory gets this far.
  static constexpr unsigned kMaxTries = 1U << 24;

  [[nodiscard]] bool has_room(uint64_t position) const {
    // Acquire: the owner has read the entry's last lap. Pairs with the releases in
    // CompletionRing::set_limit() and publish_lazy_limit().
    return !header_.overrun && (position < header_.lazy_limit.load(std::memory_order_acquire) ||
                                position < header_.limit.load(std::memory_order_acquire));
  }

  CqHeader& header_;
  CqRingEntry* entries_;
  unsigned order_;
  uint64_t mask_;
  uint64_t lap_;  // What one lap adds to a claim.
};

}  // namespace hv::queue
