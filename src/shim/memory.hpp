// What the wrappers of libc's memory calls have in common. They report to mr/memory_events.hpp.
//
// A wrapper passes on a call that touches no MR by a tail call, unless the call is variadic. The
// reason is ThreadSanitizer: it ignores calls whose return address is in this library
// (sanitizers.cpp), and has to see the program's. The compiler makes a tail call from a noexcept
// wrapper only if the next function's type is noexcept too.
#pragma once

#include <optional>
#include <string_view>

#include "os/in_library.hpp"
#include "os/mapping.hpp"

namespace hv::shim {

// Finds out whether all the program's calls reach the wrappers. They do not if an allocator or libc
// comes before this library in the loader's order. In libc's case this function hooks the calls of
// the objects that are loaded now. Under --check it also hooks their malloc and calloc. It takes
// the loader's lock.
void probe_memory_wrappers();
// The two halves of that probe. `program` is the loader's handle for the global scope.
bool mapping_wrappers_work(void* program);
bool heap_wrappers_work(void* program);

// Comes before an allocation of `size` bytes. If the checker's quarantine has lately taken a block
// of that size, the allocator gets it back, so that the program sees the usual reuse of addresses.
void release_for_reuse(size_t size);
// The function that does so for "malloc" or "calloc". Null for other names, and other allocators
// than glibc's. The library exports neither name, since their calls would then be slower always.
void* allocation_hook(std::string_view name);

// Tells registration caches that the allocator unmaps these pages. UCX and libfabric learn of that
// by overwriting the start of munmap with a jump to their hook. If they stand behind libc in the
// loader's order, the munmap that they find is our wrapper, which glibc's allocator never calls, so
// they would go on using a stale MR. Keeps errno. The caller is not inside an events::Change.
void tell_munmap_hook(os::Range pages);

// Marks a wrapper's thread as os::InLibrary for a scope, if this library called the wrapper.
class Caller {
 public:
  explicit Caller(const void* return_address) {
    if (os::is_ours(return_address)) in_library_.emplace();
  }

 private:
  std::optional<os::InLibrary> in_library_;
};

}  // namespace hv::shim
