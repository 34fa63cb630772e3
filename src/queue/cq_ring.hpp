// The shared half of a completion ring: the slots into which peers write receive completions.
//
// A position only grows. Its low bits name a slot, and the rest, the lap, is the slot's owner bit
// made wider: a slot is full while it shows the reader's lap, so no slot is kept spare. A producer
// claims a position, fills the slot, and marks it ready. It may stop or die in between, so nobody
// ever waits for it: the owner parks the slot and reads on, and later laps leave it void.
// tests/model checks this protocol.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <span>

#include "base/fault.hpp"
#include "os/atomic.hpp"
#include "os/segment.hpp"
#include "queue/arming.hpp"

namespace hv::queue {

// Names one peer to the owner of a queue, which gave it the number.
using Token = uint32_t;
constexpr Token kTokens = 1 << 12;

constexpr unsigned kMaxCqOrder = 22;
constexpr size_t kMaxInlinePayload = 32;
// How many entries ahead a stream asks for its cache lines.
constexpr unsigned kAhead = 8;

// The fields of a completion that do not come from the work request.
struct Cqe {
  // Beside the three IBV_WC_ flags that we use.
  static constexpr uint8_t kXrc = 0x10;  // `src_qp` is the XRC QP that passed the message on.
  static constexpr uint8_t kSolicited = 0x20;
  // The owner has yet to place the payload, which is in the slot, or in the cell that this names.
  static constexpr uint8_t kInline = 0x40;
  static constexpr uint8_t kInCell = 0x04;
  static constexpr uint8_t kIpv4 = 0x80;

  // Field by field. A plain copy of a fresh CQE is wide loads, which wait for its narrow stores.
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

// A position, who claimed it, and the slot's flags.
struct Claim {
  static constexpr uint64_t kParked = 1;  // A late producer may still write to the slot.
  static constexpr uint64_t kVoid = 2;    // The position was passed over, and has no entry.

  static uint64_t of(uint64_t position, Token token) { return position << 14 | token << 2; }
  static uint64_t position(uint64_t claim) { return claim >> 14; }
  static Token token(uint64_t claim) { return (claim >> 2) % kTokens; }
};

// A small message costs this one cache line.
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

struct CqHeader {
  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> slots;
  os::Relaxed<uint32_t> order;
  os::Relaxed<uint32_t> cq;
  os::Relaxed<uint32_t> channel;  // A number that no other channel of the owner has had, or 0.
  os::Relaxed<uint8_t> stamped;   // Each slot's payload begins with the time of its completion.
  os::Relaxed<uint8_t> overrun;
  std::atomic<uint8_t> closed;  // While the CQ is resized.
  // Never above `limit`, and seldom written, so that producers keep this line in their caches.
  std::atomic<uint64_t> lazy_limit;

  // The first position that would overrun the CQ.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> limit;
  // Where producers start to look. It may lag.
  alignas(os::kCacheLinePair) os::Relaxed<uint64_t> tail;
  alignas(os::kCacheLinePair) std::atomic<Arming> arming;
  os::Relaxed<Arming> woken_for;  // The last value about which a sender has sent a notice.
};

// A producer's view.
class CqRing {
 public:
  CqRing(os::SegmentView segment, uint32_t offset)
      : header_(*segment.at<CqHeader>(offset)),
        slots_(segment.at<CqRingEntry>(header_.slots)),
        order_(std::min<uint32_t>(header_.order, kMaxCqOrder)),
        mask_((uint64_t{1} << order_) - 1),
        lap_(Claim::of(mask_ + 1, 0)) {}

  [[nodiscard]] uint32_t cq() const { return header_.cq; }
  [[nodiscard]] uint32_t channel() const { return header_.channel; }
  [[nodiscard]] bool stamped() const { return header_.stamped; }
  // Pairs with the store in CompletionRing::close(), through the caller's hazard pointer.
  [[nodiscard]] bool closed() const { return header_.closed.load(std::memory_order_seq_cst); }

  struct Place {
    CqRingEntry* slot = nullptr;
    uint64_t position = 0;
  };

  // A claim waits for its line, which the owner polls. This lets that overlap the caller's checks.
  void prepare_claim() const { os::prefetch_for_write(&slots_[header_.tail & mask_]); }

  // The same for wake().
  void prepare_wake() const { os::prefetch_for_write(&header_.arming); }

  // One try, which succeeds for a lone producer that is well within the limit.
  Place try_claim(Token token) {
    const uint64_t position = header_.tail;
    CqRingEntry& slot = slots_[position & mask_];
    const uint64_t mine = Claim::of(position, token);
    uint64_t seen = mine - lap_;
    // The orderings are those of has_room() and claim().
    if (header_.overrun || position >= header_.lazy_limit.load(std::memory_order_acquire) ||
        !slot.claim.compare_exchange_strong(seen, mine, std::memory_order_acq_rel)) [[unlikely]]
      return {};
    header_.tail = position + 1;
    return {&slot, position};
  }

  // Gives no slot if the CQ has overrun.
  Place claim(Token token) {
    const uint64_t size = mask_ + 1;
    uint64_t position = header_.tail;
    // A guess that is right for a lone producer. Reading first would cost a second transfer.
    uint64_t seen = Claim::of(position - size, token);
    for (unsigned tries = 0; tries < kMaxTries && has_room(position); ++tries) {
      CqRingEntry& slot = slots_[position & mask_];
      const bool parked = seen & Claim::kParked;
      const uint64_t mine =
          Claim::of(position, token) | (parked ? Claim::kParked | Claim::kVoid : 0);
      // Acquire pairs with the owner's unparking. Release shows the owner our earlier entries.
      if (slot.claim.compare_exchange_strong(seen, mine, std::memory_order_acq_rel)) {
        header_.tail = position + 1;
        if (!parked) return {&slot, position};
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
    // Pairs with the acquire in CompletionRing::is_ready().
    place.slot->ready_lap.store(static_cast<uint32_t>(place.position >> order_),
                                std::memory_order_release);
  }

  // Both, with `fill(payload)` in between. The owner polls the slot's line, so the caller has all
  // ready, and it is written in one burst.
  template <class Fill>
  Place push(Token token, const Cqe& cqe, Fill fill) {
    const Place place = claim(token);
    if (!place.slot) [[unlikely]]
      return place;
    place.slot->cqe.assign(cqe);
    fill(place.slot->payload.data());
    publish(place);
    return place;
  }

  // After publish(). A claim waits for its line, so a stream would pay for each in turn. Plain
  // stores fetch several at once, which a prefetch on AMD does not. These change nothing, whoever
  // has the slot: a QP number's top byte is always 0.
  [[gnu::no_sanitize_thread]] void fetch_ahead(Place place) const {
    // Not those that the owner has yet to read. Relaxed: only a hint.
    if (place.position % kAhead != 0 ||
        header_.tail + 2 * kAhead > header_.lazy_limit.load(std::memory_order_relaxed))
      return;
    for (size_t ahead = kAhead; ahead < 2 * kAhead; ++ahead) {
      Cqe& cqe = slots_[(place.position + ahead) & mask_].cqe;
      reinterpret_cast<volatile uint8_t*>(
          &cqe.src_qp)[std::endian::native == std::endian::little ? 3 : 0] = 0;
    }
  }

  // After publish(), on a CQ that has a channel: raises the event, if it is due. `signal(bit)` adds
  // to the channel's eventfd, if `can_signal()`; `notice()` asks the owner to look.
  template <class CanSignal, class Signal, class WakeUp>
  void wake(Place place, bool solicited, CanSignal can_signal, Signal signal, WakeUp wake_up) {
    // Pairs with the fence in CompletionRing::arm(): it sees the CQE, or we see it armed.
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
    header_.woken_for = seen;  // Only now, or our death would silence the other senders.
  }

 private:
  // Each failed try is another producer's success, so only damaged memory gets this far.
  static constexpr unsigned kMaxTries = 1U << 24;

  [[nodiscard]] bool has_room(uint64_t position) const {
    // Both pair with the releases in CompletionRing::publish_limit(): the slot has been read.
    return !header_.overrun && (position < header_.lazy_limit.load(std::memory_order_acquire) ||
                                position < header_.limit.load(std::memory_order_acquire));
  }

  CqHeader& header_;
  CqRingEntry* slots_;
  unsigned order_;
  uint64_t mask_;
  uint64_t lap_;  // What one lap adds to a claim.
};

}  // namespace hv::queue
