// Scatter-to-CQE: a send's payload may travel with its CQE, in the slot or in a cell that the slot
// names (shm/payload_pool.hpp). The CQ's owner places it when it takes the CQE in.
#pragma once

#include "mr/translation.hpp"
#include "shm/payload_pool.hpp"
#include "verbs/driver.hpp"

namespace hv::verbs {

// One CQ's. That CQ's lock guards it.
class Scatter {
 public:
  explicit Scatter(Driver& driver) : driver_(driver), segment_(driver.segment.view()) {}

  static bool has_payload(uint8_t flags) {
    return flags & (queue::Cqe::kInline | queue::Cqe::kInCell);
  }

  // Places a payload, if the CQE has one, in the `first` SGE of its receive. False if
  // that cannot be written. Call consume() next.
  bool place(const queue::CqRingEntry& slot, const queue::Cqe& cqe, const ibv_sge& first,
             uint32_t pd, shm::Consumption& progress);

  // The same with no call, for a buffer in the MR of the last. False if it needs place().
  bool try_place(const queue::CqRingEntry& slot, uint8_t flags, uint32_t length,
                 const ibv_sge& buffer, shm::Consumption& progress) {
    const std::byte* from = source_of(slot, flags, length);
    if (!from || length > buffer.length || epoch_ != shared_.load_epoch() ||
        !buffer_.covers(buffer.lkey, buffer.addr, length)) [[unlikely]]
      return false;
    // A word of 0 says that no requester has ever taken over.
    return progress.guard.try_copy(0, buffer_.data(buffer.addr), from, length);
  }

  // Counts a CQE of the QP. True if a requester is placing payloads: await_takeover() then comes
  // before the CQE or its cell is given up.
  [[nodiscard]] static bool consume(shm::Consumption& progress) {
    // Release: the payload is in place. Pairs with the acquire in PayloadLog::trim().
    progress.consumed.store(progress.consumed.load(std::memory_order_relaxed) + 1,
                            std::memory_order_release);
    // A requester takes over only while we are stopped, which is a fence: it has seen the count, or
    // we see its word. Acquire: as in await_takeover().
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return progress.guard.word.load(std::memory_order_acquire) & shm::Consumption::kTakingOver;
  }
  // Returns the guard's word, once no requester is placing payloads.
  uint64_t await_takeover(uint32_t qpn, shm::Consumption& progress);

  void release_cell(const queue::CqRingEntry& slot, uint8_t flags) const {
    if (flags & queue::Cqe::kInCell) cell_of(slot).release(segment_);
  }

 private:
  static shm::Cell cell_of(const queue::CqRingEntry& slot) {
    shm::Cell cell{};
    std::memcpy(&cell, &slot.payload[queue::CqRingEntry::kCellAt], sizeof cell);
    return cell;
  }

  // Null if the length is too great.
  [[nodiscard]] const std::byte* source_of(const queue::CqRingEntry& slot, uint8_t flags,
                                           uint32_t length) const {
    if (flags & queue::Cqe::kInline) [[likely]]
      return length <= slot.payload.size() ? slot.payload.data() : nullptr;
    return length <= shm::kLongestPayload ? segment_.at<std::byte>(cell_of(slot).bytes) : nullptr;
  }

  Driver& driver_;
  shm::SegmentHeader& shared_ = driver_.shared;
  const os::SegmentView segment_;
  uint64_t epoch_ = 0;
  mr::Translation buffer_;
};

}  // namespace hv::verbs
