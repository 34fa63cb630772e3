#include "shm/payload_pool.hpp"

#include <mutex>

namespace hv::shm {

std::optional<Cell> PayloadPool::take(size_t length) {
  size_t index = 0;
  while (kCellClasses[index].size < length) ++index;
  Class& cells = classes_[index];
  const std::lock_guard held(lock_);
  if (cells.free_count == 0 && !refill(index)) return std::nullopt;
  const uint8_t cell = cells.free[--cells.free_count];
  const size_t start = cell_bytes_before(index) + size_t{cell} * kCellClasses[index].size;
  return Cell{segment_.offset_of(&area_.cells[start]),
              segment_.offset_of(&area_.released[index][cell]), ++cells.generations[cell]};
}

// With no cell free: frees those that the target has released.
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
  constexpr os::Duration kPatience = std::chrono::microseconds(30);
  const CellClass& shape = kCellClasses[index];
  Class& cells = classes_[index];
  reclaim(index);
  if (2 * cells.free_count <= cells.made) {
    const int wanted = std::clamp<int>(2 * cells.made, shape.first_batch, shape.most);
    while (cells.made < wanted) cells.free[cells.free_count++] = static_cast<uint8_t>(cells.made++);
  }
  cells.stalled = cells.free_count == 0 &&
                  (cells.stalled || !os::spin_until([&] { return reclaim(index); }, kPatience));
  return !cells.stalled;
}

}  // namespace hv::shm
