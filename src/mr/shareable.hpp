// Memory that is shareable from birth: ibv_alloc_buf's, device memory, and under --memory=share the
// program's page-aligned allocations. Thread-safe, and fit to be called from inside free().
#pragma once

#include <cstddef>

namespace hv::mr::shareable {

// Whether the block is one of these. It costs one range test.
inline bool owns(const void* /*block*/) { return false; }
// These two are for a block that is.
inline size_t size_of(const void* /*block*/) { return 0; }
inline void release(void* /*block*/) {}

}  // namespace hv::mr::shareable
