// The wrappers of the calls that give back heap memory. See memory.hpp.
//
// glibc's allocator unmaps pages without calling the exported munmap, so this file works out which
// pages go: those of a block that has a mapping of its own, and those above the program break when
// it falls.
#include <gnu/libc-version.h>
#include <malloc.h>

#include <cstdlib>
#include <cstring>

#include "mr/memory_events.hpp"
#include "mr/quarantine.hpp"
#include "mr/shareable.hpp"
#include "shim/memory.hpp"
#include "shim/next.hpp"

// glibc's copy of the program break. Unlike sbrk(0), it runs no other library's hook.
extern "C" void* __curbrk;

namespace hv::shim {
namespace {

namespace events = mr::events;
namespace shareable = mr::shareable;
using events::Change;

constinit Next<void*(size_t) noexcept> next_malloc("malloc");
constinit Next<void*(size_t, size_t) noexcept> next_calloc("calloc");
constinit Next<void(void*) noexcept> next_free("free");
constinit Next<void*(void*, size_t) noexcept> next_realloc("realloc");
constinit Next<void*(void*, size_t, size_t) noexcept> next_reallocarray("reallocarray");
constinit Next<size_t(void*) noexcept> next_usable_size("malloc_usable_size");
constinit Next<int(size_t) noexcept> next_malloc_trim("malloc_trim");
constinit Next<int(void*) noexcept> next_brk("brk");
constinit Next<void*(intptr_t) noexcept> next_sbrk("sbrk");

// The results of heap_wrappers_work(). The first is set when its call of free(nullptr) gets here.
constinit os::Relaxed<bool> free_probed;
constinit os::Relaxed<bool> sizes_known;  // The next allocator has its own malloc_usable_size.
constinit os::Relaxed<bool> is_glibc;

// Finds the next free, and calls it. dlsym frees the text of an earlier error, and so calls this
// function again; that inner call leaks its block.
[[gnu::noinline]] void free_before_constructors(void* block) noexcept {
  [[gnu::tls_model("initial-exec")]] static constinit thread_local volatile bool finding = false;
  if (finding) return;
  finding = true;
  next_free.get();
  finding = false;
  next_free.get()(block);
}

[[gnu::constructor]] void find_next_heap_functions() {
  free_before_constructors(nullptr);
  next_realloc.get(), next_reallocarray.get(), next_usable_size.get(), next_malloc_trim.get();
  next_brk.get(), next_sbrk.get();
}

template <class Function>
void* library_of(Function* function) {
  Dl_info found{};
  return dladdr(reinterpret_cast<void*>(function), &found) ? found.dli_fbase : nullptr;
}

os::Range bytes_of(void* block) {
  const auto begin = reinterpret_cast<uintptr_t>(block);
  return {begin, begin + (shareable::owns(block) ? shareable::size_of(block)
                                                 : next_usable_size.get()(block))};
}

// The word before a block of glibc's is its chunk's size, with the flag IS_MMAPPED
// (malloc/malloc.c).
bool has_own_mapping(void* block) { return is_glibc && (static_cast<size_t*>(block)[-1] & 2); }

// Whether giving back a block, which is not null, could change an MR.
[[gnu::always_inline]] inline bool matters(void* block, const void* caller) {
  if (shareable::owns(block)) return true;
  if (!events::any() || !sizes_known) [[likely]]
    return false;
  if (is_glibc && events::any_freed()) return true;
  if (os::is_ours(caller)) return false;
  return has_own_mapping(block) ? events::touch(bytes_of(block).pages())
                                : events::touch_unfreed(bytes_of(block));
}

// Surrounds a call into the allocator, on the caller's stack. If the program break falls meanwhile,
// it records the lost pages as unmapped.
class BreakWatch {
 public:
  BreakWatch() = default;
  ~BreakWatch() {
    in_allocator_.reset();
    const uintptr_t after = now();
    if (after >= before_) [[likely]]
      return;
    const os::Range pages{os::page_ceiling(after), os::page_ceiling(before_)};
    if (!events::touch(pages)) return;
    Change(Change::Kind::kUnmapFreed, pages).unmapped(pages);
    tell_munmap_hook(pages);
  }
  BreakWatch(const BreakWatch&) = delete;
  BreakWatch& operator=(const BreakWatch&) = delete;

  // Relaxed: another thread may be inside the allocator, and will see its own change.
  static uintptr_t now() {
    return reinterpret_cast<uintptr_t>(__atomic_load_n(&__curbrk, __ATOMIC_RELAXED));
  }

 private:
  uintptr_t before_ = now();
  // A hook such as UCX's brings the allocator's munmap to our wrapper, under the allocator's lock.
  // The wrapper must then wait for no grace period, and need not, as the MRs of freed blocks have
  // had theirs.
  std::optional<os::InLibrary> in_allocator_{std::in_place};
};

// Tells the MRs over `bytes` of a free. A block of the library's own is no buffer of the program's,
// even if an MR covers it.
void announce_free(os::Range bytes) {
  if (!os::InLibrary::now() && events::touch_unfreed(bytes)) events::before_free(bytes);
}

// The pages of a block that has a mapping of its own, if they are in an MR. Otherwise empty.
os::Range registered_mapping(void* block) {
  if (shareable::owns(block) || !has_own_mapping(block)) return {};
  const os::Range pages = bytes_of(block).pages();
  return events::touch(pages) ? pages : os::Range{};
}

// A free may trim the heap, and another thread may grow it again, and find a cached MR there,
// before BreakWatch can tell the cache. So the cache hears of the block's whole pages first. That
// is not left until the block leaves the quarantine: a cache may call malloc under the lock of its
// hook.
void tell_caches_of_free(os::Range bytes) {
  const os::Range whole_pages{os::page_ceiling(bytes.begin), os::page_floor(bytes.end)};
  if (whole_pages.begin < whole_pages.end && !os::InLibrary::now()) tell_munmap_hook(whole_pages);
}

// Gives a block that has no mapping of its own back to where it came from.
void give_back(void* block) {
  if (shareable::owns(block)) return shareable::release(block);
  const BreakWatch watch;
  next_free.get()(block);
}

// The checker's quarantine, if the program is freeing these bytes inside an MR. Another allocator
// than glibc's may have a quarantine of its own, and must see the free.
mr::Quarantine* quarantine_for(os::Range bytes) {
  mr::Quarantine* quarantine = mr::quarantine();
  return quarantine && is_glibc && !os::InLibrary::now() && events::touch(bytes) ? quarantine
                                                                                 : nullptr;
}

// Runs a call into the quarantine, which may allocate. free() keeps errno.
template <class Call>
auto in_quarantine(Call call) {
  const os::InLibrary in_library;
  const int error = errno;
  const auto result = call();
  errno = error;
  return result;
}

void give_back_excess(mr::Quarantine& quarantine) {
  while (void* block = in_quarantine([&] { return quarantine.take_excess(); })) give_back(block);
}

void hold_or_give_back(void* block, os::Range bytes) {
  using Verdict = mr::Quarantine::Verdict;
  mr::Quarantine* quarantine = quarantine_for(bytes);
  if (!quarantine) return give_back(block);
  const Verdict verdict = in_quarantine([&] { return quarantine->hold(bytes); });
  if (verdict != Verdict::kHeld) give_back(block);
  // The allocator then meets the double free, as it would have without the quarantine.
  if (verdict == Verdict::kFreedTwice) give_back(block);
  give_back_excess(*quarantine);
}

void note_unmapping(void* block) {
  const os::Range bytes = bytes_of(block);
  if (mr::Quarantine* quarantine = quarantine_for(bytes)) {
    in_quarantine([&] { return quarantine->note_unmapping(bytes), true; });
    give_back_excess(*quarantine);
  }
}

// These two take the place of malloc and calloc under --check.
void* malloc_after_quarantine(size_t size) noexcept {
  release_for_reuse(size);
  return next_malloc.get()(size);
}

void* calloc_after_quarantine(size_t count, size_t size) noexcept {
  release_for_reuse(count * size);
  return next_calloc.get()(count, size);
}

// The functions that take a `caller` are the wrappers' slow paths. They are never inlined, since a
// function whose locals have their addresses taken makes no tail call.

[[gnu::noinline]] void free_registered(void* block, const void* caller) noexcept {
  const Caller mark(caller);
  if (const os::Range pages = registered_mapping(block); !pages.empty()) {
    note_unmapping(block);
    tell_munmap_hook(pages);
    const Change change(Change::Kind::kUnmap, pages);
    next_free.get()(block);
    change.unmapped(pages);
  } else {
    const os::Range bytes = bytes_of(block);
    announce_free(bytes);
    tell_caches_of_free(bytes);
    hold_or_give_back(block, bytes);
  }
}

// A realloc that never grows the block in place.
void* realloc_by_copy(void* block, size_t size, const void* caller) {
  const size_t old_size = bytes_of(block).size();
  if (size != 0 && size <= old_size) return block;
  void* moved = nullptr;
  if (size != 0) {
    if (!(moved = malloc(size))) return nullptr;
    announce_free(bytes_of(block));  // The copy takes the payloads along.
    std::memcpy(moved, block, old_size);
  }
  free_registered(block, caller);
  return moved;
}

[[gnu::noinline]] void* realloc_registered(void* block, size_t size, const void* caller) noexcept {
  const Caller mark(caller);
  if (shareable::owns(block)) return realloc_by_copy(block, size, caller);
  if (const os::Range pages = registered_mapping(block); !pages.empty()) {
    tell_munmap_hook(pages);
    const Change change(Change::Kind::kUnmap, pages);
    void* result = next_realloc.get()(block, size);
    if (result == block) {
      change.unmapped({bytes_of(block).pages().end, pages.end});
    } else if (result || size == 0) {
      change.unmapped(pages);
    }
    return result;
  }
  const os::Range bytes = bytes_of(block);
  // The allocator's own realloc would free the block past the quarantine.
  if ((size == 0 || size > bytes.size()) && quarantine_for(bytes))
    return realloc_by_copy(block, size, caller);
  announce_free(bytes);
  const BreakWatch watch;
  return next_realloc.get()(block, size);
}

// The pages that are lost if the program break moves to `address`.
os::Range pages_above(uintptr_t address) {
  if (!events::any()) return {};
  return {os::page_ceiling(address), os::page_ceiling(BreakWatch::now())};
}

template <class Call>
[[gnu::noinline]] auto lower_break(os::Range pages, Call call) {
  const Change change(Change::Kind::kUnmap, pages);
  const auto result = call();
  change.unmapped(pages & os::Range{os::page_ceiling(BreakWatch::now()), pages.end});
  return result;
}

}  // namespace

void release_for_reuse(size_t size) {
  mr::Quarantine* quarantine = mr::quarantine();
  if (!quarantine || os::InLibrary::now()) return;
  if (void* block = in_quarantine([&] { return quarantine->take_for_reuse(size); }))
    give_back(block);
}

void* allocation_hook(std::string_view name) {
  if (!is_glibc) return nullptr;
  // Later, dlsym could allocate, and so come back to the hook.
  next_malloc.get(), next_calloc.get();
  if (name == "malloc") return reinterpret_cast<void*>(malloc_after_quarantine);
  return name == "calloc" ? reinterpret_cast<void*>(calloc_after_quarantine) : nullptr;
}

bool heap_wrappers_work(void* program) {
  if (auto* found = reinterpret_cast<decltype(&free)>(dlsym(program, "free"))) found(nullptr);
  void* allocator = library_of(next_free.get());
  is_glibc = allocator == library_of(&gnu_get_libc_version);
  sizes_known = allocator == library_of(next_usable_size.get());
#ifdef HOSTVERBS_SANITIZED
  // The sanitizer's allocator stands before us, and this build is there to test the usual paths.
  return true;
#else
  return free_probed && sizes_known;
#endif
}

#pragma GCC visibility push(default)

extern "C" void free(void* block) noexcept {
  if (!block) {
    if (!free_probed) free_probed = true;
    return;
  }
  if (!next_free.found()) [[unlikely]]
    return free_before_constructors(block);
  const void* caller = __builtin_return_address(0);
  return matters(block, caller) ? free_registered(block, caller) : next_free.get()(block);
}

extern "C" void* realloc(void* block, size_t size) noexcept {
  const void* caller = __builtin_return_address(0);
  if (!block || !matters(block, caller)) return next_realloc.get()(block, size);
  return realloc_registered(block, size, caller);
}

extern "C" void* reallocarray(void* block, size_t count, size_t size) noexcept {
  const void* caller = __builtin_return_address(0);
  if (!block || (size != 0 && count > SIZE_MAX / size) || !matters(block, caller))
    return next_reallocarray.get()(block, count, size);
  return realloc_registered(block, count * size, caller);
}

extern "C" int malloc_trim(size_t pad) noexcept {
  const BreakWatch watch;
  return next_malloc_trim.get()(pad);
}

extern "C" int brk(void* address) noexcept {
  const os::Range pages = pages_above(reinterpret_cast<uintptr_t>(address));
  if (!events::touch(pages)) return next_brk.get()(address);
  return lower_break(pages, [=] { return next_brk.get()(address); });
}

extern "C" void* sbrk(intptr_t increment) noexcept {
  const os::Range pages = pages_above(BreakWatch::now() + increment);
  if (!events::touch(pages)) return next_sbrk.get()(increment);
  return lower_break(pages, [=] { return next_sbrk.get()(increment); });
}

#pragma GCC visibility pop

}  // namespace hv::shim
