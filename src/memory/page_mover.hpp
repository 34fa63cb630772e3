// Moves private pages onto the segment and back, in place, without losing a store.
//
// The caller blocks signals and holds the control mutex, which stills the background thread. No
// region covers the pages, which keeps peers away. Nothing here allocates: the heap may lie in the
// range.
#pragma once

#include <sys/mman.h>

#include "os/maps.hpp"

namespace hv::memory {

constexpr int kPrivateZeros = MAP_PRIVATE | MAP_ANONYMOUS;

// Returns how many bytes from the start of `pages` are now on the segment, at `offset`. That is
// none if other threads exist and cannot be held off.
size_t move_onto_segment(os::Range pages, int segment_fd, uint64_t offset);

enum class Restored {
  kAnonymous,
  kOnSegment,  // The mapping still refers to its offsets, which must not be used again.
};

// Makes a mapping of moved pages private again.
Restored move_back(const os::Vma& moved, int segment_fd);

// Copies a range of the segment to `to`, which is zeroed, and leaves out the holes.
void read_segment(int segment_fd, uint64_t offset, os::Range to);

}  // namespace hv::memory
