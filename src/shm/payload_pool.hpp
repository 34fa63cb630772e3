// The cells in which one sender's payloads wait, in the target's segment, for ibv_poll_cq to place
// them.
//
// Payloads for different CQs are placed in any order, so the cells cannot be a ring. A CQE names
// its cell and the generation of this use, and the target releases the cell by writing that
// generation back. The sender reads those generations only when it has run out of cells.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "os/queue_lock.hpp"
#include "os/segment.hpp"
#include "shm/request_ring.hpp"

namespace hv::shm {

// One size of cell.
struct CellClass {
  uint32_t size;
  uint16_t first_batch;  // A pool touches more cells only when so many are too few.
  uint16_t most;
};
constexpr std::array<CellClass, 4> kCellClasses{
    {{512, 16, 256}, {4 << 10, 4, 64}, {32 << 10, 2, 12}, {128 << 10, 2, 8}}};
constexpr size_t kLongestPayload = kCellClasses.back().size;

constexpr size_t cell_bytes_before(size_t index) {
  size_t bytes = 0;
  for (size_t i = 0; i < index; ++i) bytes += size_t{kCellClasses[i].size} * kCellClasses[i].most;
  return bytes;
}

// The part of a target's segment that one peer writes to. It starts as zeros, and takes memory only
// as it is used.
struct PeerArea {
  alignas(os::kCacheLinePair)
      std::array<std::array<std::atomic<uint8_t>, 256>, kCellClasses.size()> released;
  RequestRing ring;
  alignas(4096) std::array<std::byte, cell_bytes_before(kCellClasses.size())> cells;
};
static_assert(sizeof(PeerArea) <= 2 << 20);

// A cell in use, as a CQE names it. The offsets are in the target's segment.
struct Cell {
  void release(os::SegmentView segment) const {
    // Release: the payload has been read. Pairs with the acquire in PayloadPool::reclaim().
    segment.at<std::atomic<uint8_t>>(released)->store(generation, std::memory_order_release);
  }

  uint32_t bytes;
  uint32_t released;
  uint8_t generation;
};

// Allocates the cells of one PeerArea, in the sender. Thread-safe: `lock_` guards it.
class PayloadPool {
 public:
  PayloadPool(os::SegmentView segment, PeerArea& area) : segment_(segment), area_(area) {}

  // A cell for up to kLongestPayload bytes. If none is free, it spins briefly for the target to
  // release one, and then gives up.
  std::optional<Cell> take(size_t length);

 private:
  struct Class {
    uint16_t made = 0;
    uint16_t free_count = 0;
    bool stalled = false;  // The last spin for a cell was in vain, so do not spin again.
    std::array<uint8_t, 256> free;
    std::array<uint8_t, 256> generations{};
  };

  bool refill(size_t index);
  bool reclaim(size_t index);

  const os::SegmentView segment_;
  PeerArea& area_;
  os::QueueLock lock_;
  std::array<Class, kCellClasses.size()> classes_;
};

}  // namespace hv::shm
