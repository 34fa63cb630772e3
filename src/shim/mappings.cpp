// The wrappers of the calls that unmap, replace, protect or lock pages. See memory.hpp.
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <cstdarg>

#include "mr/memory_events.hpp"
#include "os/maps.hpp"
#include "os/memory_lock.hpp"
#include "shim/memory.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

namespace events = mr::events;
using events::Change;

using Mmap = void*(void*, size_t, int, int, int, off_t) noexcept;
constinit Next<Mmap> next_mmap("mmap");
constinit Next<Mmap> next_mmap64("mmap64");
constinit Next<int(void*, size_t) noexcept> next_munmap("munmap");
constinit Next<void*(void*, size_t, size_t, int, ...) noexcept> next_mremap("mremap");
constinit Next<int(void*, size_t, int) noexcept> next_mprotect("mprotect");
constinit Next<int(void*, size_t, int, int) noexcept> next_pkey_mprotect("pkey_mprotect");
constinit Next<void*(int, const void*, int) noexcept> next_shmat("shmat");
constinit Next<int(const void*) noexcept> next_shmdt("shmdt");
constinit Next<int(int) noexcept> next_mlockall("mlockall");

constinit os::Relaxed<bool> munmap_probed;

// Later, dlsym could run in a signal handler, or clear an error that dlerror is yet to give.
[[gnu::constructor]] void find_next_mapping_functions() {
  next_mmap.get(), next_mmap64.get(), next_munmap.get(), next_mremap.get(), next_mprotect.get();
  next_pkey_mprotect.get(), next_shmat.get(), next_shmdt.get(), next_mlockall.get();
}

// Empty if the kernel will refuse the address or the length, or if there is no MR to care.
os::Range pages_at(const void* address, size_t length) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (!events::any() || begin != os::page_floor(begin)) return {};
  return {begin, os::page_ceiling(begin + length)};
}

// Relaxed: the program itself orders a call before its registration of the same pages.
void count_call() { events::mapping_calls.fetch_add(1, std::memory_order_relaxed); }

// The functions that take a `caller` are the wrappers' slow paths. They are never inlined, since a
// function whose locals have their addresses taken makes no tail call.

// For a `call` that unmaps or replaces all the pages if it returns true.
template <class Call>
void unmap_pages(os::Range pages, const void* caller, Call call) {
  const Caller mark(caller);
  const Change change(Change::Kind::kUnmap, pages);
  if (call()) {
    change.unmapped(pages);
  } else if (errno != EINVAL && errno != EBADF && errno != EACCES) {
    // The kernel removes the old mapping before it knows that it can make the new one.
    change.may_have_unmapped();
  }
}

[[gnu::noinline]] int munmap_registered(void* address, size_t length, const void* caller) {
  int result = 0;
  unmap_pages(pages_at(address, length), caller,
              [&] { return (result = next_munmap.get()(address, length)) == 0; });
  return result;
}

bool replaces(int flags) { return (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED; }

bool mmap_matters(void* address, size_t length, int flags) {
  return replaces(flags) ? events::touch(pages_at(address, length)) : events::any_freed();
}

[[gnu::noinline]] void* mmap_registered(Mmap* next, void* address, size_t length, int protection,
                                        int flags, int fd, off_t offset, const void* caller) {
  void* result = nullptr;
  const auto call = [&] {
    return (result = next(address, length, protection, flags, fd, offset)) != MAP_FAILED;
  };
  if (replaces(flags)) {
    unmap_pages(pages_at(address, length), caller, call);
  } else if (call() && events::touch(pages_at(result, length))) {
    // The addresses were free, so an allocator has unmapped a freed MR's pages by itself.
    const Caller mark(caller);
    const os::Range pages = pages_at(result, length);
    Change(Change::Kind::kUnmapFreed, pages).unmapped(pages);
  }
  return result;
}

[[gnu::noinline]] void* mremap_registered(void* address, size_t old_size, size_t new_size,
                                          int flags, void* to, const void* caller) {
  const os::Range source = pages_at(address, old_size);
  const os::Range target = flags & MREMAP_FIXED ? pages_at(to, new_size) : os::Range{};
  const Caller mark(caller);
  const Change change(Change::Kind::kUnmap, source | target);
  void* result = next_mremap.get()(address, old_size, new_size, flags, to);
  if (result == address) {
    change.unmapped({os::page_ceiling(source.begin + new_size), source.end});
  } else if (result != MAP_FAILED) {
    change.unmapped(source);
    change.unmapped(target);
  } else if (!target.empty()) {
    change.may_have_unmapped();
  }
  return result;
}

// A thread may lack the rights to any `key` but the default, which is 0; -1 keeps the pages' key.
[[gnu::noinline]] int mprotect_registered(void* address, size_t length, int protection, int key,
                                          const void* caller) {
  const Caller mark(caller);
  const Change change(Change::Kind::kProtect, pages_at(address, length),
                      key > 0 ? PROT_NONE : protection);
  const int result = key == -1 ? next_mprotect.get()(address, length, protection)
                               : next_pkey_mprotect.get()(address, length, protection, key);
  change.protection_set(result == 0, key > 0);
  return result;
}

[[gnu::noinline]] void* shmat_replacing(int id, const void* address, int flags,
                                        const void* caller) {
  shmid_ds segment{};
  if (shmctl(id, IPC_STAT, &segment) != 0) return next_shmat.get()(id, address, flags);
  const auto begin = reinterpret_cast<uintptr_t>(address) & (flags & SHM_RND ? -SHMLBA : -1);
  void* result = nullptr;
  unmap_pages(pages_at(reinterpret_cast<void*>(begin), segment.shm_segsz), caller,
              [&] { return (result = next_shmat.get()(id, address, flags)) != MAP_FAILED; });
  return result;
}

// The pages of the System V segment that is attached at `address`, which mprotect may have split.
os::Range attachment_at(uintptr_t address) {
  const os::NoCancel no_cancel;
  os::Maps maps;
  const std::optional<os::Vma> first = maps.next(address);
  os::Range pages;
  for (std::optional<os::Vma> vma = first;
       vma && vma->shared && vma->device == first->device && vma->inode == first->inode &&
       vma->range.begin - address == vma->offset;
       vma = maps.next(pages.end)) {
    pages = pages | vma->range;
  }
  return pages;
}

[[gnu::noinline]] int shmdt_registered(const void* address, const void* caller) {
  int result = 0;
  unmap_pages(attachment_at(reinterpret_cast<uintptr_t>(address)), caller,
              [&] { return (result = next_shmdt.get()(address)) == 0; });
  return result;
}

}  // namespace

bool mapping_wrappers_work(void* program) {
  // Calling the program's munmap also finds ours behind another wrapper, or behind a PLT entry.
  if (auto* found = reinterpret_cast<decltype(&munmap)>(dlsym(program, "munmap")))
    found(nullptr, 0);
  return munmap_probed;
}

#pragma GCC visibility push(default)

extern "C" int munmap(void* address, size_t length) noexcept {
  if (length == 0) munmap_probed = true;
  if (!events::touch(pages_at(address, length))) return next_munmap.get()(address, length);
  return munmap_registered(address, length, __builtin_return_address(0));
}

extern "C" void* mmap(void* address, size_t length, int protection, int flags, int fd,
                      off_t offset) noexcept {
  count_call();
  Mmap* next = next_mmap.get();
  if (!mmap_matters(address, length, flags))
    return next(address, length, protection, flags, fd, offset);
  return mmap_registered(next, address, length, protection, flags, fd, offset,
                         __builtin_return_address(0));
}

extern "C" void* mmap64(void* address, size_t length, int protection, int flags, int fd,
                        off64_t offset) noexcept {
  count_call();
  Mmap* next = next_mmap64.get();
  if (!mmap_matters(address, length, flags))
    return next(address, length, protection, flags, fd, offset);
  return mmap_registered(next, address, length, protection, flags, fd, offset,
                         __builtin_return_address(0));
}

// A function with a va_list makes no tail call, but ThreadSanitizer does not watch this one.
extern "C" void* mremap(void* address, size_t old_size, size_t new_size, int flags, ...) noexcept {
  count_call();
  void* to = nullptr;
  if (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) {
    va_list more;
    va_start(more, flags);
    to = va_arg(more, void*);
    va_end(more);
  }
  if (!events::touch(pages_at(address, old_size)) &&
      !((flags & MREMAP_FIXED) && events::touch(pages_at(to, new_size)))) {
    return next_mremap.get()(address, old_size, new_size, flags, to);
  }
  return mremap_registered(address, old_size, new_size, flags, to, __builtin_return_address(0));
}

extern "C" int mprotect(void* address, size_t length, int protection) noexcept {
  count_call();
  if (!events::touch(pages_at(address, length)))
    return next_mprotect.get()(address, length, protection);
  return mprotect_registered(address, length, protection, -1, __builtin_return_address(0));
}

extern "C" int pkey_mprotect(void* address, size_t length, int protection, int key) noexcept {
  count_call();
  if (!events::touch(pages_at(address, length)))
    return next_pkey_mprotect.get()(address, length, protection, key);
  return mprotect_registered(address, length, protection, key, __builtin_return_address(0));
}

extern "C" void* shmat(int id, const void* address, int flags) noexcept {
  count_call();
  if (!(flags & SHM_REMAP) || !events::any()) return next_shmat.get()(id, address, flags);
  return shmat_replacing(id, address, flags, __builtin_return_address(0));
}

extern "C" int shmdt(const void* address) noexcept {
  if (!events::any()) return next_shmdt.get()(address);
  return shmdt_registered(address, __builtin_return_address(0));
}

extern "C" int mlockall(int flags) noexcept {
  return os::lock_all_but_ours(flags, next_mlockall.get());
}

#pragma GCC visibility pop

}  // namespace hv::shim
