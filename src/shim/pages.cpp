// The wrappers of libc that keep moved pages invisible (memory/invisible.hpp).
#include <sys/mman.h>

#include <cstdarg>

#include "memory/invisible.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

constinit Next<int(void*, size_t, int)> next_madvise("madvise");
constinit Next<void*(void*, size_t, size_t, int, ...)> next_mremap("mremap");

}  // namespace

#pragma GCC visibility push(default)

extern "C" int madvise(void* address, size_t length, int advice) noexcept {
  return memory::advise(next_madvise.get(), address, length, advice);
}

extern "C" void* mremap(void* address, size_t old_size, size_t new_size, int flags, ...) noexcept {
  va_list rest;
  va_start(rest, flags);
  void* target = flags & (MREMAP_FIXED | MREMAP_DONTUNMAP) ? va_arg(rest, void*) : nullptr;
  va_end(rest);
  return memory::remap(next_mremap.get(), address, old_size, new_size, flags, target);
}

#pragma GCC visibility pop

}  // namespace hv::shim
