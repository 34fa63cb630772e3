// Scatter-to-CQE: a send's payload may travel with its CQE, in the slot or in a cell that the slot
// names (shm/payload_pool.hpp). The CQ's owner places it when it takes the CQE in.
#pragma once

#include "device/device.hpp"
#include "mr/translation.hpp"
#include "shm/payload_pool.hpp"

namespace hv::device {

// One CQ's. That CQ's lock guards it.
class Scatter {
 public:
  explicit Scatter(Device& device) : device_(device), segment_(device.segment.view()) {}

  static bool has_payload(const queue::Cqe& cqe) {
    return cqe.flags & (queue::Cqe::kInline | queue::Cqe::kInCell);
  }

  // Counts a CQE of the QP as consumed, once its payload, if any, is in `buffer`. That is the first
  // SGE of its receive. False if the buffer cannot be written.
  bool consume(const queue::Slot& slot, const queue::Cqe& cqe, const ibv_sge& buffer, uint32_t pd) {
    Consumption& progress = consumption_of(cqe);
    const uint64_t number = progress.consumed.load(std::memory_order_relaxed) + 1;
    const bool placed = !has_payload(cqe) || place(slot, cqe, buffer, pd, progress, number);
    // Release: the payload is in place. Pairs with the acquire in PayloadLog::trim().
    progress.consumed.store(number, std::memory_order_release);
    // A requester takes over only while we are stopped, which is a fence: it has seen the count, or
    // we see its word.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (progress.guard.word.load(std::memory_order_acquire) & Consumption::kTakingOver) [[unlikely]]
      await_takeover(cqe);
    release_cell(slot, cqe);
    return placed;
  }

  void release_cell(const queue::Slot& slot, const queue::Cqe& cqe) const {
    if (cqe.flags & queue::Cqe::kInCell) cell_of(slot).release(segment_);
  }

 private:
  static shm::Cell cell_of(const queue::Slot& slot) {
    shm::Cell cell{};
    std::memcpy(&cell, &slot.payload[queue::Slot::kCellAt], sizeof cell);
    return cell;
  }

  [[nodiscard]] Consumption& consumption_of(const queue::Cqe& cqe) const {
    return shared_.qps[index_of(cqe.qp_tag)].consumption[cqe.qp_tag >> kQpIndexBits];
  }

  bool place(const queue::Slot& slot, const queue::Cqe& cqe, const ibv_sge& buffer, uint32_t pd,
             Consumption& progress, uint64_t number) {
    const bool in_cell = cqe.flags & queue::Cqe::kInCell;
    const uint32_t length = cqe.byte_len;
    if (length > buffer.length || length > (in_cell ? shm::kLongestPayload : slot.payload.size()))
        [[unlikely]]
      return false;
    const std::byte* bytes =
        in_cell ? segment_.at<std::byte>(cell_of(slot).bytes) : slot.payload.data();
    // Acquire: what a requester has placed for us. Pairs with PayloadLog::take_over().
    const uint64_t word = progress.guard.word.load(std::memory_order_acquire);
    if (!(word & Consumption::kTakingOver) && Consumption::placed(word) < number &&
        epoch_ == shared_.load_epoch() && buffer_.covers(buffer.lkey, buffer.addr, length) &&
        progress.guard.copy(word, buffer_.data(buffer.addr), bytes, length)) [[likely]]
      return true;
    return place_slowly(cqe, bytes, {buffer.addr, length, buffer.lkey}, pd, number);
  }

  bool place_slowly(queue::Cqe cqe, const std::byte* bytes, ibv_sge buffer, uint32_t pd,
                    uint64_t number);
  // Returns the guard's word, once no requester is placing payloads.
  uint64_t await_takeover(queue::Cqe cqe);

  Device& device_;
  Shared& shared_ = device_.shared;
  const os::SegmentView segment_;
  uint64_t epoch_ = 0;
  mr::Translation buffer_;
};

}  // namespace hv::device
