// Makes moved pages behave as the private pages that they were. The shim calls these, also from
// inside allocators, so none allocates.
#pragma once

#include <cstddef>

namespace hv::memory {

// `next` is the function that the program would have called without us.
using Madvise = int (*)(void*, size_t, int);
using Mremap = void* (*)(void*, size_t, size_t, int, ...);

int advise(Madvise next, void* address, size_t length, int advice);
void* remap(Mremap next, void* address, size_t old_size, size_t new_size, int flags, void* target);

// For pthread_atfork: the child gets its own copy.
void before_fork();
void after_fork_in_parent();
void after_fork_in_child();

// True if the program's calls of madvise reach us. They do not if we were loaded by dlopen.
bool shim_in_place();

}  // namespace hv::memory
