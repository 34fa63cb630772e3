// The switch for the wrappers of posix_memalign, memalign, aligned_alloc, valloc and pvalloc.
#pragma once

namespace hv::shim {

// Finds out whether the program's free, realloc and malloc_usable_size are ours, since no other
// allocator's would know a shareable block. It follows probe_memory_wrappers(), and takes the
// loader's lock.
void probe_aligned_wrappers();

// Sets whether page-aligned allocations are shareable from now on, if the probe allows it. A forked
// child starts without.
void share_aligned_allocations(bool wanted);

}  // namespace hv::shim
