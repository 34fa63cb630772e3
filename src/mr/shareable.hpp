// Memory that is shareable from birth: ibv_alloc_buf's, device memory, and under --memory=share the
// program's page-aligned allocations. Thread-safe, and fit to be called from inside free().
//
// The blocks lie in the arena: one sealed, sparse memfd in one reserved range of addresses. They do
// not depend on an open device. A forked child lacks them, and may free them to no effect.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "os/atomic.hpp"
#include "os/maps.hpp"

namespace hv::mr::shareable {

// The part of the arena that has been in use, here or in an ancestor. It only grows.
struct Bounds {
  os::Relaxed<uintptr_t> begin;
  std::atomic<size_t> size;
};
inline constinit Bounds bounds;

// Whether the block is from the arena. This costs one range test.
inline bool owns(const void* block) {
  // Acquire: `begin` is valid once the size is not 0. Pairs with the store in Arena::grow().
  const size_t size = bounds.size.load(std::memory_order_acquire);
  return reinterpret_cast<uintptr_t>(block) - bounds.begin < size;
}
// size_of() and release() are for a block that the arena owns. The size is in whole pages, and 0
// for an ancestor process's block.
size_t size_of(const void* block);
void release(void* block);

// Sets whether the arena and its descriptor stay when it has no blocks, as they do while the device
// is open.
void keep_arena(bool keep);

// Whether a mapping is of the arena's file. The program may have mapped another over a block.
bool is_arena(const os::Vma& vma);

// Null if the arena cannot serve the request. `alignment` is a power of two. Like the functions
// above, it leaves errno alone.
void* allocate(size_t size, size_t alignment);

// Whole pages for the device's own allocations: from the arena, or else from the heap.
struct FreePages {
  void operator()(void* block) const;
};
using Pages = std::unique_ptr<void, FreePages>;
// Throws std::bad_alloc.
Pages allocate_pages(size_t size);

// Keeps the blocks under an MR from being reused, so that a request for a block that the program
// has freed never reaches a later allocation. The arena's mutex guards the counts of pins.
class Pin {
 public:
  Pin() = default;
  explicit Pin(os::Range range);
  Pin(Pin&& other) noexcept : range_(std::exchange(other.range_, {})), serial_(other.serial_) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(range_, other.range_);
    std::swap(serial_, other.serial_);
    return *this;
  }
  ~Pin();

 private:
  os::Range range_;
  // The serial number of the latest block when the pin was made. Later blocks in the range are not
  // pinned.
  uint64_t serial_ = 0;
};

}  // namespace hv::mr::shareable
