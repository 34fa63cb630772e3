// The wrappers of the calls that unmap, replace, protect or lock pages. See memory.hpp.
#include <link.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstdarg>
#include <span>
#include <vector>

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
using Munmap = int(void*, size_t) noexcept;
using Mremap = void*(void*, size_t, size_t, int, void*) noexcept;
using Mprotect = int(void*, size_t, int, int) noexcept;  // The last is pkey_mprotect's key.
using Madvise = int(void*, size_t, int) noexcept;
using Shmat = void*(int, const void*, int) noexcept;
using Shmdt = int(const void*) noexcept;
constinit Next<Mmap> next_mmap("mmap");
constinit Next<Mmap> next_mmap64("mmap64");
constinit Next<Munmap> next_munmap("munmap");
constinit Next<void*(void*, size_t, size_t, int, ...) noexcept> next_mremap("mremap");
constinit Next<int(void*, size_t, int) noexcept> next_mprotect("mprotect");
constinit Next<Mprotect> next_pkey_mprotect("pkey_mprotect");
constinit Next<Madvise> next_madvise("madvise");
constinit Next<Shmat> next_shmat("shmat");
constinit Next<Shmdt> next_shmdt("shmdt");
constinit Next<long(long, ...)> next_syscall("syscall");
constinit Next<int(void*) noexcept> next_dlclose("dlclose");
constinit Next<int(int) noexcept> next_mlockall("mlockall");

constinit os::Relaxed<bool> munmap_probed;

// Looks the functions up at load time. Later, dlsym could run in a signal handler, or clear an
// error that dlerror is yet to give.
[[gnu::constructor]] void find_next_mapping_functions() {
  next_mmap.get(), next_mmap64.get(), next_munmap.get(), next_mremap.get(), next_mprotect.get();
  next_pkey_mprotect.get(), next_shmat.get(), next_shmdt.get(), next_syscall.get();
  next_mlockall.get(), next_madvise.get(), next_dlclose.get();
}

// The pages that a call names. Empty if the kernel will refuse the address or the length, or if
// there is no MR.
os::Range pages_at(const void* address, size_t length) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  if (!events::any() || begin != os::page_floor(begin)) return {};
  return {begin, os::page_ceiling(begin + length)};
}

// Relaxed: the program itself orders a call before its registration of the same pages.
void count_call() { events::mapping_calls.fetch_add(1, std::memory_order_relaxed); }

// The functions that take a `caller` are the wrappers' slow paths. They are never inlined, since a
// function whose locals have their addresses taken makes no tail call.

// Makes a `call` that returns true if it has unmapped or replaced all of `pages`, and records the
// outcome.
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

[[gnu::noinline]] int munmap_registered(Munmap* next, void* address, size_t length,
                                        const void* caller) {
  int result = 0;
  unmap_pages(pages_at(address, length), caller,
              [&] { return (result = next(address, length)) == 0; });
  return result;
}

bool replaces(int flags) { return (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == MAP_FIXED; }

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
    tell_munmap_hook(pages);
  }
  return result;
}

[[gnu::noinline]] void* mremap_registered(Mremap* next, void* address, size_t old_size,
                                          size_t new_size, int flags, void* to,
                                          const void* caller) {
  const os::Range source = pages_at(address, old_size);
  const os::Range target = flags & MREMAP_FIXED ? pages_at(to, new_size) : os::Range{};
  const Caller mark(caller);
  const Change change(Change::Kind::kUnmap, source | target);
  void* result = next(address, old_size, new_size, flags, to);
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
[[gnu::noinline]] int mprotect_registered(Mprotect* next, void* address, size_t length,
                                          int protection, int key, const void* caller) {
  const Caller mark(caller);
  const Change change(Change::Kind::kProtect, pages_at(address, length),
                      key > 0 ? PROT_NONE : protection);
  const int result = next(address, length, protection, key);
  change.protection_set(result == 0, key > 0);
  return result;
}

constexpr int kGuardInstall = 102;  // MADV_GUARD_INSTALL, since Linux 6.13.

// For advice that drops pages. Payloads for the old pages are placed first, so that none lands in
// the new ones.
[[gnu::noinline]] int madvise_registered(Madvise* next, void* address, size_t length, int advice,
                                         const void* caller) {
  const Caller mark(caller);
  const Change change(Change::Kind::kUnmap, pages_at(address, length));
  if (advice == kGuardInstall) change.may_have_unmapped();
  return next(address, length, advice);
}

// The loader unmaps a library unseen, and with it those that only it needs. So the MRs in any
// library count as freed.
[[gnu::noinline]] int dlclose_registered(void* handle) {
  std::vector<os::Range> segments;
  const auto collect = [](dl_phdr_info* object, size_t, void* list) {
    for (const ElfW(Phdr) & part : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const uintptr_t begin = object->dlpi_addr + part.p_vaddr;
      const os::Range bytes{begin, begin + part.p_memsz};
      if (*object->dlpi_name && part.p_type == PT_LOAD && events::touch_unfreed(bytes))
        static_cast<std::vector<os::Range>*>(list)->push_back(bytes);
    }
    return 0;
  };
  dl_iterate_phdr(collect, &segments);
  // before_free() may wait, so it must not run inside the callback, which holds the loader's lock.
  for (const os::Range bytes : segments) events::before_free(bytes);
  return next_dlclose.get()(handle);
}

[[gnu::noinline]] void* shmat_replacing(Shmat* next, int id, const void* address, int flags,
                                        const void* caller) {
  shmid_ds segment{};
  if (shmctl(id, IPC_STAT, &segment) != 0) return next(id, address, flags);
  const auto begin = reinterpret_cast<uintptr_t>(address) & (flags & SHM_RND ? -SHMLBA : -1);
  void* result = nullptr;
  unmap_pages(pages_at(reinterpret_cast<void*>(begin), segment.shm_segsz), caller,
              [&] { return (result = next(id, address, flags)) != MAP_FAILED; });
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

[[gnu::noinline]] int shmdt_registered(Shmdt* next, const void* address, const void* caller) {
  int result = 0;
  if (const os::NoCancel no_cancel; !os::Maps()) {
    // Without /proc, as after a chroot, we cannot tell where the segment ends.
    const Caller mark(caller);
    const Change change(Change::Kind::kUnmap, {reinterpret_cast<uintptr_t>(address), UINTPTR_MAX});
    change.may_have_unmapped();
    return next_shmdt.get()(address);
  }
  unmap_pages(attachment_at(reinterpret_cast<uintptr_t>(address)), caller,
              [&] { return (result = next(address)) == 0; });
  return result;
}

// The filters, which are always inlined, send a call that touches an MR to its slow path. `next`
// makes the call itself.

[[gnu::always_inline]] inline int filter_munmap(Munmap* next, void* address, size_t length,
                                                const void* caller) {
  if (!events::touch(pages_at(address, length))) return next(address, length);
  return munmap_registered(next, address, length, caller);
}

[[gnu::always_inline]] inline void* filter_mmap(Mmap* next, void* address, size_t length,
                                                int protection, int flags, int fd, off_t offset,
                                                const void* caller) {
  count_call();
  if (!(replaces(flags) ? events::touch(pages_at(address, length)) : events::any_freed()))
    return next(address, length, protection, flags, fd, offset);
  return mmap_registered(next, address, length, protection, flags, fd, offset, caller);
}

[[gnu::always_inline]] inline void* filter_mremap(Mremap* next, void* address, size_t old_size,
                                                  size_t new_size, int flags, void* to,
                                                  const void* caller) {
  count_call();
  if (!events::touch(pages_at(address, old_size)) &&
      !((flags & MREMAP_FIXED) && events::touch(pages_at(to, new_size)))) {
    return next(address, old_size, new_size, flags, to);
  }
  return mremap_registered(next, address, old_size, new_size, flags, to, caller);
}

[[gnu::always_inline]] inline int filter_mprotect(Mprotect* next, void* address, size_t length,
                                                  int protection, int key, const void* caller) {
  count_call();
  if (!events::touch(pages_at(address, length))) return next(address, length, protection, key);
  return mprotect_registered(next, address, length, protection, key, caller);
}

[[gnu::always_inline]] inline int filter_madvise(Madvise* next, void* address, size_t length,
                                                 int advice, const void* caller) {
  const bool drops = advice == MADV_DONTNEED || advice == MADV_FREE || advice == MADV_REMOVE ||
                     advice == kGuardInstall;
  // An allocator may call madvise under its lock, where we must not wait. The MRs concerned then
  // have no payloads: freed MRs take none, and no MR does if the allocator comes before this
  // library.
  if (!drops || !events::hears_heap || !events::touch_unfreed(pages_at(address, length)))
    return next(address, length, advice);
  return madvise_registered(next, address, length, advice, caller);
}

[[gnu::always_inline]] inline void* filter_shmat(Shmat* next, int id, const void* address,
                                                 int flags, const void* caller) {
  count_call();
  if (!(flags & SHM_REMAP) || !events::any()) return next(id, address, flags);
  return shmat_replacing(next, id, address, flags, caller);
}

[[gnu::always_inline]] inline int filter_shmdt(Shmdt* next, const void* address,
                                               const void* caller) {
  return events::any() ? shmdt_registered(next, address, caller) : next(address);
}

// Makes a wrapped call by its system call number. It avoids libc's function, since a library that
// has patched that function, as UCX does, ends its hook with syscall(), and would be called again.
template <long number, class Result, class... Arguments>
Result by_number(Arguments... arguments) noexcept {
  return (Result)next_syscall.get()(number, (long)arguments...);  // Integers, or pointers.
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
  const void* caller = __builtin_return_address(0);
  // The call of tell_munmap_hook gets this far only if there is no hook to tell.
  if (reinterpret_cast<uintptr_t>(address) % 2 != 0 && os::is_ours(caller)) return -1;
  return filter_munmap(next_munmap.get(), address, length, caller);
}

extern "C" void* mmap(void* address, size_t length, int protection, int flags, int fd,
                      off_t offset) noexcept {
  return filter_mmap(next_mmap.get(), address, length, protection, flags, fd, offset,
                     __builtin_return_address(0));
}

extern "C" void* mmap64(void* address, size_t length, int protection, int flags, int fd,
                        off64_t offset) noexcept {
  return filter_mmap(next_mmap64.get(), address, length, protection, flags, fd, offset,
                     __builtin_return_address(0));
}

// A function with a va_list makes no tail call, which is harmless here: ThreadSanitizer does not
// watch mremap.
extern "C" void* mremap(void* address, size_t old_size, size_t new_size, int flags, ...) noexcept {
  void* to = nullptr;
  if (flags & (MREMAP_FIXED | MREMAP_DONTUNMAP)) {
    va_list more;
    va_start(more, flags);
    to = va_arg(more, void*);
    va_end(more);
  }
  return filter_mremap([](auto... arguments) noexcept { return next_mremap.get()(arguments...); },
                       address, old_size, new_size, flags, to, __builtin_return_address(0));
}

extern "C" int mprotect(void* address, size_t length, int protection) noexcept {
  const auto next = [](void* at, size_t size, int wanted, int /*key*/) noexcept {
    return next_mprotect.get()(at, size, wanted);
  };
  return filter_mprotect(next, address, length, protection, -1, __builtin_return_address(0));
}

extern "C" int pkey_mprotect(void* address, size_t length, int protection, int key) noexcept {
  return filter_mprotect(next_pkey_mprotect.get(), address, length, protection, key,
                         __builtin_return_address(0));
}

extern "C" int madvise(void* address, size_t length, int advice) noexcept {
  return filter_madvise(next_madvise.get(), address, length, advice, __builtin_return_address(0));
}

extern "C" int dlclose(void* handle) noexcept {
  if (!events::any() || os::InLibrary::now() || os::is_ours(__builtin_return_address(0)))
    return next_dlclose.get()(handle);
  return dlclose_registered(handle);
}

extern "C" void* shmat(int id, const void* address, int flags) noexcept {
  return filter_shmat(next_shmat.get(), id, address, flags, __builtin_return_address(0));
}

extern "C" int shmdt(const void* address) noexcept {
  return filter_shmdt(next_shmdt.get(), address, __builtin_return_address(0));
}

// The wrapper of syscall(). It passes six arguments on, whatever the caller has given, as libc
// does. It has a C++ name of its own so as not to be noexcept: a thread may be cancelled in a futex
// wait.
long numbered_call(long number, ...) asm("syscall");
long numbered_call(long number, ...) {
  std::array<long, 6> words{};
  va_list more;
  va_start(more, number);
  for (long& word : words) word = va_arg(more, long);
  va_end(more);
  const auto [first, second, third, fourth, fifth, sixth] = words;
  const auto pointer = [](long word) { return reinterpret_cast<void*>(word); };
  const auto word_of = [](void* result) { return reinterpret_cast<long>(result); };
  const auto small = [](long word) { return static_cast<int>(word); };
  const void* caller = __builtin_return_address(0);
  // The library's own calls (os::raw) must raise no memory event.
  switch (os::is_ours(caller) ? -1 : number) {
    case SYS_munmap:
      return filter_munmap(by_number<SYS_munmap>, pointer(first), second, caller);
    case SYS_mmap:
      return word_of(filter_mmap(by_number<SYS_mmap>, pointer(first), second, small(third),
                                 small(fourth), small(fifth), sixth, caller));
    case SYS_mremap:
      return word_of(filter_mremap(by_number<SYS_mremap>, pointer(first), second, third,
                                   small(fourth), pointer(fifth), caller));
    case SYS_mprotect:
      return filter_mprotect(by_number<SYS_mprotect>, pointer(first), second, small(third), -1,
                             caller);
    case SYS_pkey_mprotect:
      return filter_mprotect(by_number<SYS_pkey_mprotect>, pointer(first), second, small(third),
                             small(fourth), caller);
    case SYS_madvise:
      return filter_madvise(by_number<SYS_madvise>, pointer(first), second, small(third), caller);
    case SYS_shmat:
      return word_of(
          filter_shmat(by_number<SYS_shmat>, small(first), pointer(second), small(third), caller));
    case SYS_shmdt:
      return filter_shmdt(by_number<SYS_shmdt>, pointer(first), caller);
    default:
      return next_syscall.get()(number, first, second, third, fourth, fifth, sixth);
  }
}

extern "C" int mlockall(int flags) noexcept {
  return os::lock_all_but_ours(flags, next_mlockall.get());
}

#pragma GCC visibility pop

// The wrapper above, whichever munmap the loader binds the name to.
extern "C" [[gnu::alias("munmap")]] int hv_own_munmap(void* address, size_t length) noexcept;

// A hook invalidates its cache first, and then makes the system call, which refuses an odd address.
void tell_munmap_hook(os::Range pages) {
  if (!events::touch(pages)) return;
  Munmap* const volatile entry = hv_own_munmap;  // An inlined copy would lack the hook's jump.
  const int error = errno;
  entry(reinterpret_cast<void*>(pages.begin + 1), pages.end - pages.begin - 1);
  errno = error;
}

}  // namespace hv::shim
