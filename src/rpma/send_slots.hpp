// The library's count of a send queue, which keeps selective signaling from jamming it.
//
// The device frees a slot only when a completion for it, or for a later WR, has been polled. So the
// library signals a WR itself when too many have gone unsignaled. A WR's wr_id is its number, and
// the caller's context waits here.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "rpma/owned.hpp"

namespace hostverbs::internal {

// Which of an operation's completions the caller sees.
enum class Shown : uint8_t { kAlways, kOnError, kNever };

// What the library keeps of a send WR until its completion is polled.
struct SendSlot {
  uint64_t context = 0;
  Shown shown = Shown::kNever;
  Operation operation = {};
  bool awaits_reply = false;  // A flush request. Nothing is posted behind it until it has ended.
};

inline SendSlot slot_for(Operation operation, Options options) {
  return {options.context, options.report == Report::kAlways ? Shown::kAlways : Shown::kOnError,
          operation};
}

// The connection's post lock guards the posting side, and the CQ's lock the polling side.
class SendSlots {
 public:
  void resize(uint32_t depth, uint32_t signal_interval) {
    limit_ = depth_ = depth;
    interval_ = signal_interval == 0 ? (depth + 1) / 2 : std::min(signal_interval, depth);
    must_signal_ = interval_ - 1;
    slots_.resize(std::bit_ceil(depth));
    mask_ = static_cast<uint32_t>(slots_.size()) - 1;
  }

  // Posting

  [[nodiscard]] bool has_room() const { return in_flight() < limit_; }

  // `submit` takes the wr_id and the send flags.
  template <class Submit>
  Posted post(const SendSlot& slot, Submit submit) {
    const uint32_t number = posted_;
    // No branches, since the answer differs from one post to the next.
    const bool signal =
        (number == must_signal_) | (slot.shown == Shown::kAlways) | slot.awaits_reply;
    slots_[number & mask_] = slot;
    if (!submit(kTag | number, signal ? unsigned{IBV_SEND_SIGNALED} : 0)) return {false};
    posted_ = number + 1;
    if (signal) must_signal_ = number + interval_;
    if (slot.awaits_reply) limit_ = 0;
    return {true};
  }

  [[nodiscard]] bool request_has_ended() const { return limit_ == 0 && in_flight() == 0; }
  void reopen() { limit_ = depth_; }

  // Polling

  // The slot of a completion, or null for a receive.
  SendSlot* find(const ibv_wc& wc) {
    const auto number = static_cast<uint32_t>(wc.wr_id);
    SendSlot& slot = slots_[number & mask_];
    if (wc.status == IBV_WC_SUCCESS && !(wc.opcode & IBV_WC_RECV)) [[likely]]
      return &slot;
    if (wc.status == IBV_WC_SUCCESS) return nullptr;
    // A failed completion has no opcode, so the wr_id must tell. A receive's context would have to
    // match both the tag and a number in flight. Relaxed: only the polling side writes `freed_`.
    const bool in_flight = number - freed_.load(std::memory_order_relaxed) < depth_;
    return wc.wr_id == (kTag | number) && in_flight ? &slot : nullptr;
  }

  // Release: the freed slots have been read, so a poster may fill them again. Pairs with
  // in_flight().
  void free_through(const ibv_wc& wc) {
    freed_.store(static_cast<uint32_t>(wc.wr_id) + 1, std::memory_order_release);
  }

 private:
  // The top half of every send WR's wr_id. No pointer and no small number begins like this.
  static constexpr uint64_t kTag = 0xa5e7'd510'0000'0000;

  // Acquire: the poller has read the freed slots. Pairs with free_through().
  [[nodiscard]] uint32_t in_flight() const {
    return posted_ - freed_.load(std::memory_order_acquire);
  }

  std::vector<SendSlot> slots_ =
      std::vector<SendSlot>(1);  // A CQ of receives alone keeps this one.
  uint32_t mask_ = 0;
  uint32_t depth_ = 0;
  uint32_t interval_ = 0;
  uint32_t limit_ = 0;        // The depth, or 0 behind a flush request.
  uint32_t must_signal_ = 0;  // The number of the next WR that must be signaled.
  uint32_t posted_ = 0;
  std::atomic<uint32_t> freed_{0};
};

}  // namespace hostverbs::internal
