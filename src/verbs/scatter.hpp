// Scatter-to-CQE: a send's payload may travel with its CQE, in the ring entry or in a cell that the
// entry names (shm/payload_pool.hpp). The CQ's owner *places* the payload in the receive's buffer
// when it takes the CQE in.
#pragma once

#include "mr/translation.hpp"
#include "shm/payload_pool.hpp"
#include "verbs/driver.hpp"

namespace hv::verbs {

// Places the payloads of one CQ, and caches the last MR's translation. The CQ's lock guards it.
class Scatter {
 public:
  explicit Scatter(Driver& driver) : driver_(driver), segment_(driver.segment.view()) {}

  static bool has_payload(uint8_t flags) {
    return flags & (queue::Cqe::kInline | queue::Cqe::kInCell);
  }

  // Places the CQE's payload, if it has one, in the `first` SGE of its receive. False if that
  // buffer cannot be written. Call consume() next.
  bool place(const queue::CqRingEntry& entry, const queue::Cqe& cqe, const ibv_sge& first,
             uint32_t pd, shm::Consumption& progress);

  // The fast path of place(), for a buffer in the same MR as the last. False if it declines.
  bool try_place(const queue::CqRingEntry& entry, uint8_t flags, uint32_t length,
                 const ibv_sge& buffer, shm::Consumption& progress) {
    const std::byte* from = source_of(entry, flags, length);
    if (!from || length > buffer.length || epoch_ != shared_.load_epoch() ||
        !buffer_.covers(buffer.lkey, buffer.addr, length)) [[unlikely]]
      return false;
    // A word of 0 says that no requester has ever taken over.
    return progress.guard.try_copy(0, buffer_.data(buffer.addr), from, length);
  }

  // Counts a receive CQE as taken in. True if a requester is placing the QP's payloads itself: the
  // caller must then await_takeover() before it frees the CQE or its cell.
  [[nodiscard]] static bool consume(shm::Consumption& progress) {
    // Release: the payload is in place. Pairs with the acquire in PayloadLog::trim().
    progress.consumed.store(progress.consumed.load(std::memory_order_relaxed) + 1,
                            std::memory_order_release);
    // A requester takes over only while this process is stopped, which acts as a fence: either it
    // has seen the count, or we see its word. Acquire: what it has placed, as in await_takeover().
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return progress.guard.word.load(std::memory_order_acquire) & shm::Consumption::kTakingOver;
  }
  // Returns the guard's word, once no requester is placing payloads.
  uint64_t await_takeover(uint32_t qpn, shm::Consumption& progress);

  void release_cell(const queue::CqRingEntry& entry, uint8_t flags) const {
    if (flags & queue::Cqe::kInCell) cell_of(entry).release(segment_);
  }

 private:
  static shm::Cell cell_of(const queue::CqRingEntry& entry) {
    shm::Cell cell{};
    std::memcpy(&cell, &entry.payload[queue::CqRingEntry::kCellAt], sizeof cell);
    return cell;
  }

  // Where the payload waits. Null if the length, which a peer wrote, is too great.
  [[nodiscard]] const std::byte* source_of(const queue::CqRingEntry& entry, uint8_t flags,
                                           uint32_t length) const {
    if (flags & queue::Cqe::kInline) [[likely]]
      return length <= entry.payload.size() ? entry.payload.data() : nullptr;
    return length <= shm::kLongestPayload ? segment_.at<std::byte>(cell_of(entry).bytes) : nullptr;
  }

  Driver& driver_;
  shm::SegmentHeader& shared_ = driver_.shared;
  const os::SegmentView segment_;
  uint64_t epoch_ = 0;
  mr::Translation buffer_;
};

}  // namespace hv::verbs
