// The only functions of libc that we wrap. They keep moved pages invisible (memory/invisible.hpp).
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdarg>

#include "memory/invisible.hpp"
#include "os/atomic.hpp"

namespace {

// No guarded static: an allocator may call us before any constructor, or from inside dlsym.
template <class Function>
Function next(hv::os::Relaxed<Function>& cached, const char* name) {
  if (!cached) cached = reinterpret_cast<Function>(dlsym(RTLD_NEXT, name));
  return cached;
}

constinit hv::os::Relaxed<hv::memory::Madvise> next_madvise;
constinit hv::os::Relaxed<hv::memory::Mremap> next_mremap;

}  // namespace

#pragma GCC visibility push(default)

extern "C" int madvise(void* address, size_t length, int advice) noexcept {
  return hv::memory::advise(next(next_madvise, "madvise"), address, length, advice);
}

extern "C" void* mremap(void* address, size_t old_size, size_t new_size, int flags, ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return hv::memory::remap(next(next_mremap, "mremap"), address, old_size, new_size, flags, target);
}

#pragma GCC visibility pop
