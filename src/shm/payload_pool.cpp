#include "shm/payload_pool.hpp"

#include <mutex>

namespace hv::shm {
namespace {

constexpr std::array kCellsStart{cell_bytes_before(0), cell_bytes_before(1), cell_bytes_before(2),
                                 cell_bytes_before(3)};
static_assert(kCellsStart.size() == kCellClasses.size());

}  // namespace

std::optional<Cell> PayloadPool::take(size_t length) {
  size_t index = 0;
  while (kCellClasses[index].size < length) ++index;
  Class& cells = classes_[index];
  const std::lock_guard held(lock_);
  if (cells.free_count == 0 && !refill(index)) return std::nullopt;
  const uint8_t cell = cells.free[--cells.free_count];
  const auto bytes_of = [&](size_t number) {
    return &area_.cells[kCellsStart[index] + number * kCellClasses[index].size];
  };
  // The next cell's cache lines are with the target, which read them last. Fetch them back while
  // this message is on its way.
  if (cells.free_count > 0) {
    const std::byte* next = bytes_of(cells.free[cells.free_count - 1]);
    for (size_t at = 0; at < std::min<size_t>(length, 1024); at += 64)
      os::prefetch_for_write(next + at);
  }
  return Cell{segment_.offset_of(bytes_of(cell)), segment_.offset_of(&area_.released[index][cell]),
              ++cells.generations[cell]};
}

// Adds the cells that the target has released to the free list, which is empty.
bool PayloadPool::reclaim(size_t index) {
  Class& cells = classes_[index];
  for (size_t cell = cells.made; cell-- > 0;) {
    // Acquire: the target has read the payload. Pairs with Cell::release().
    if (area_.released[index][cell].load(std::memory_order_acquire) == cells.generations[cell])
      cells.free[cells.free_count++] = static_cast<uint8_t>(cell);
  }
  return cells.free_count > 0;
}

[[gnu::noinline]] bool PayloadPool::refill(size_t index) {
  // Enough for a target that polls to place the longest payload.
  constexpr os::Duration kReclaimTimeout = std::chrono::microseconds(30);
  const CellClass& shape = kCellClasses[index];
  Class& cells = classes_[index];
  reclaim(index);
  if (2 * cells.free_count <= cells.made) {
    const int wanted = std::clamp<int>(2 * cells.made, shape.first_batch, shape.most);
    while (cells.made < wanted) cells.free[cells.free_count++] = static_cast<uint8_t>(cells.made++);
  }
  cells.stalled =
      cells.free_count == 0 &&
      (cells.stalled || !os::spin_until([&] { return reclaim(index); }, kReclaimTimeout));
  return !cells.stalled;
}

}  // namespace hv::shm
