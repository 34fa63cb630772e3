// The wrappers of the calls that allocate aligned memory. Under --memory=share they take
// page-aligned blocks from mr/shareable.hpp, to which heap.cpp gives them back. Every other call
// goes on by a tail call, as memory.hpp explains.
#include "shim/aligned.hpp"

#include <link.h>
#include <malloc.h>
#include <pthread.h>

#include <bit>
#include <cstdlib>

#include "mr/memory_events.hpp"
#include "mr/quarantine.hpp"
#include "mr/shareable.hpp"
#include "os/maps.hpp"
#include "shim/memory.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

constinit Next<int(void**, size_t, size_t) noexcept> next_posix_memalign("posix_memalign");
constinit Next<void*(size_t, size_t) noexcept> next_memalign("memalign");
constinit Next<void*(size_t, size_t) noexcept> next_aligned_alloc("aligned_alloc");
constinit Next<void*(size_t) noexcept> next_valloc("valloc");
constinit Next<void*(size_t) noexcept> next_pvalloc("pvalloc");
constinit Next<size_t(void*) noexcept> next_malloc_usable_size("malloc_usable_size");

constinit os::Relaxed<bool> may_share;
// What the wrappers do beside passing a call on, in one word so that doing nothing costs one test.
enum Duty : uint8_t { kShare = 1, kServeQuarantine = 2 };
constinit std::atomic<uint8_t> duties;
// The bounds of the next allocator's code. jemalloc's operator new calls aligned_alloc, and its
// operator delete does not call free, so the blocks that it asks for must be its own.
constinit os::Relaxed<uintptr_t> allocator_begin;
constinit os::Relaxed<uintptr_t> allocator_end;

// Looks the functions up at load time. Later, dlsym could clear an error that dlerror is yet to
// give.
[[gnu::constructor]] void prepare_aligned_wrappers() {
  next_posix_memalign.get(), next_memalign.get(), next_aligned_alloc.get(), next_valloc.get();
  next_pvalloc.get(), next_malloc_usable_size.get();
  // Relaxed: the child has one thread.
  pthread_atfork(nullptr, nullptr, [] { duties.store(0, std::memory_order_relaxed); });
}

// Whether nothing that stands before us in the loader's order defines the function.
bool reaches_us(const char* name) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (os::is_ours(found)) return true;
  // An executable at a fixed address gives its PLT entry for a function whose address it takes.
  Dl_info library{};
  void* symbol = nullptr;
  return dladdr1(found, &library, &symbol, RTLD_DL_SYMENT) && symbol &&
         static_cast<const ElfW(Sym)*>(symbol)->st_shndx == SHN_UNDEF;
}

// A block from the arena, or null if the call is for the next allocator, which also refuses a bad
// alignment.
void* shareable_block(size_t alignment, size_t size, const void* caller) {
  // Acquire: the allocator's bounds are set. Pairs with share_aligned_allocations().
  const uint8_t due = duties.load(std::memory_order_acquire);
  if (due == 0) [[likely]]
    return nullptr;
  if ((due & kServeQuarantine) && !os::is_ours(caller)) release_for_reuse(size);
  if (!(due & kShare) || alignment < os::page_size() || !std::has_single_bit(alignment) ||
      os::is_ours(caller) ||
      os::Range{allocator_begin, allocator_end}.contains(reinterpret_cast<uintptr_t>(caller))) {
    return nullptr;
  }
  return mr::shareable::allocate(size, alignment);
}

}  // namespace

void probe_aligned_wrappers() {
  may_share = mr::events::hears_heap && reaches_us("free") && reaches_us("realloc") &&
              reaches_us("malloc_usable_size");
}

void share_aligned_allocations(bool wanted) {
  const std::optional<os::Vma> code =
      wanted && may_share ? os::Maps().next(reinterpret_cast<uintptr_t>(next_aligned_alloc.get()))
                          : std::nullopt;
  if (code) {
    allocator_begin = code->range.begin;
    allocator_end = code->range.end;
  }
  // Release: publishes the allocator's bounds. Pairs with the load in shareable_block().
  duties.store((code ? kShare : 0) | (mr::quarantine() ? kServeQuarantine : 0),
               std::memory_order_release);
}

#pragma GCC visibility push(default)

extern "C" int posix_memalign(void** result, size_t alignment, size_t size) noexcept {
  void* block = shareable_block(alignment, size, __builtin_return_address(0));
  if (!block) return next_posix_memalign.get()(result, alignment, size);
  *result = block;
  return 0;
}

extern "C" void* memalign(size_t alignment, size_t size) noexcept {
  void* block = shareable_block(alignment, size, __builtin_return_address(0));
  return block ? block : next_memalign.get()(alignment, size);
}

extern "C" void* aligned_alloc(size_t alignment, size_t size) noexcept {
  void* block = shareable_block(alignment, size, __builtin_return_address(0));
  return block ? block : next_aligned_alloc.get()(alignment, size);
}

extern "C" void* valloc(size_t size) noexcept {
  void* block = shareable_block(os::page_size(), size, __builtin_return_address(0));
  return block ? block : next_valloc.get()(size);
}

// A shareable block is whole pages already.
extern "C" void* pvalloc(size_t size) noexcept {
  void* block = shareable_block(os::page_size(), size, __builtin_return_address(0));
  return block ? block : next_pvalloc.get()(size);
}

extern "C" size_t malloc_usable_size(void* block) noexcept {
  return mr::shareable::owns(block) ? mr::shareable::size_of(block)
                                    : next_malloc_usable_size.get()(block);
}

// C23 lets this be free, whereas an allocator's own version would not know our blocks.
extern "C" void free_aligned_sized(void* block, size_t /*alignment*/, size_t /*size*/) noexcept {
  free(block);
}

#pragma GCC visibility pop

}  // namespace hv::shim
