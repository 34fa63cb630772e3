#include "mr/shareable.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <bit>
#include <cerrno>
#include <cstdlib>
#include <mutex>

#include "mr/free_ranges.hpp"
#include "os/in_library.hpp"
#include "os/memory_lock.hpp"
#include "os/thread.hpp"
#include "os/valgrind.hpp"

namespace hv::mr::shareable {
namespace {

constexpr size_t kLeastGrowth = 2 << 20;

// Gives the arena's records memory that is not from the heap, since the arena is called from inside
// allocators and memory hooks.
class MappedResource final : public std::pmr::memory_resource {
  void* do_allocate(size_t size, size_t /*alignment*/) override {
    const intptr_t start =
        os::raw::map({0, size}, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS);
    if (start == -1) throw std::bad_alloc();
    return reinterpret_cast<void*>(start);
  }
  void do_deallocate(void* start, size_t size, size_t /*alignment*/) override {
    const auto begin = reinterpret_cast<uintptr_t>(start);
    os::raw::unmap({begin, begin + size});
  }
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override {
    return this == &other;
  }
};

uint64_t soft_limit(decltype(RLIMIT_AS) resource) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return limit.rlim_cur;
}

// Reserves addresses, without access. A `range` that begins at 0 may go anywhere, and any other
// only where it says. Empty on failure.
os::Range reserve(os::Range range) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (range.begin ? MAP_FIXED_NOREPLACE : 0);
  const intptr_t start = os::raw::map(range, PROT_NONE, flags | MAP_NORESERVE);
  if (start == -1) return {};
  return {static_cast<uintptr_t>(start), start + range.size()};
}

// Reserves as many addresses as the machine has memory, if that leaves the program most of its own.
os::Range reserve_arena() {
  struct sysinfo machine {};
  sysinfo(&machine);
  const uint64_t memory = uint64_t{machine.totalram + machine.totalswap} * machine.mem_unit;
  // Valgrind manages only some tens of GiB.
  const uint64_t wanted = os::valgrind::running() ? uint64_t{4} << 30 : std::bit_ceil(memory);
  for (uint64_t size = std::bit_floor(std::min(wanted, soft_limit(RLIMIT_AS) / 8));
       size >= kLeastGrowth; size /= 2) {
    const os::Range range = reserve({0, size});
    // EAGAIN: after mlockall, a smaller range would use up the program's RLIMIT_MEMLOCK.
    if (!range.empty() || errno == EAGAIN) return range;
  }
  return {};
}

// Allocates this process's blocks from one memfd. `state.mutex` guards it.
class Arena {
 public:
  struct Block {
    size_t size;
    uint64_t serial;
    size_t pins = 0;
    bool freed = false;
  };

  // Maps a new file over the start of `reserved`, without access. Throws std::bad_alloc.
  explicit Arena(os::Range reserved) : used_{reserved.begin, reserved.begin} {
    // Growing a file past the limit would raise SIGXFSZ.
    const size_t size = os::page_floor(std::min(reserved.size(), soft_limit(RLIMIT_FSIZE)));
    range_ = {reserved.begin, reserved.begin + size};
    file_ = os::Fd::uninherited(memfd_create("hostverbs-arena", MFD_CLOEXEC | MFD_ALLOW_SEALING));
    if (fstat(file_.get(), &identity_) != 0 ||
        ftruncate(file_.get(), static_cast<off_t>(size)) != 0 ||
        fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0 ||
        !map_file(range_, PROT_NONE)) {
      throw std::bad_alloc();
    }
    // A core dump would fill the whole file with zeros.
    os::raw::advise(range_, MADV_DONTDUMP);
  }

  [[nodiscard]] os::Range range() const { return range_; }
  [[nodiscard]] bool empty() const { return blocks_.empty(); }
  [[nodiscard]] bool is_file(dev_t device, ino_t inode) const {
    return device == identity_.st_dev && inode == identity_.st_ino;
  }

  void* allocate(size_t size, size_t alignment) {
    if (size > range_.size() || alignment > range_.size() || !has_file()) return nullptr;
    size = os::page_ceiling(std::max<size_t>(size, 1));
    alignment = std::max<size_t>(alignment, os::page_size());
    os::Range block = free_.take(size, alignment);
    if (block.empty() && grow(size + alignment)) block = free_.take(size, alignment);
    if (!block.empty()) blocks_.emplace(block.begin, Block{size, ++serial_});
    return block.data();
  }

  Block* find(const void* start) {
    const auto found = blocks_.find(reinterpret_cast<uintptr_t>(start));
    return found == blocks_.end() || found->second.freed ? nullptr : &found->second;
  }

  void release(const void* start) {
    Block* block = find(start);
    if (!block) return;
    block->freed = true;
    if (block->pins == 0) recycle(reinterpret_cast<uintptr_t>(start));
  }

  // Returns the argument for unpin().
  uint64_t pin(os::Range range) {
    for (auto at = first_in(range); at != blocks_.end() && at->first < range.end; ++at) {
      ++at->second.pins;
    }
    return serial_;
  }

  void unpin(os::Range range, uint64_t serial) {
    for (auto at = first_in(range); at != blocks_.end() && at->first < range.end;) {
      auto& [begin, block] = *at++;
      if (block.serial <= serial && --block.pins == 0 && block.freed) recycle(begin);
    }
  }

 private:
  using Blocks = std::pmr::map<uintptr_t, Block>;

  Blocks::iterator first_in(os::Range range) {
    const auto after = blocks_.upper_bound(range.begin);
    if (after == blocks_.begin()) return after;
    const auto before = std::prev(after);
    return before->first + before->second.size > range.begin ? before : after;
  }

  // Makes more of the arena usable. It grows by at least a quarter, since peers map the used part
  // anew when an MR lies beyond what they have.
  bool grow(size_t needed) {
    const size_t step = os::page_ceiling(std::max({needed, used_.size() / 4, kLeastGrowth}));
    const os::Range more = os::Range{used_.end, used_.end + step} & range_;
    if (more.size() < needed || os::raw::protect(more, PROT_READ | PROT_WRITE) != 0) return false;
    os::raw::advise(more, MADV_DODUMP);
    used_.end = more.end;
    // Release: publishes `begin`. Pairs with the load in owns().
    bounds.size.store(
        std::max(used_.end - bounds.begin, bounds.size.load(std::memory_order_relaxed)),
        std::memory_order_release);
    free_.give(more);
    return true;
  }

  // False in a child that bypassed fork(), which has our records but not our pages, and once the
  // program has closed our descriptor, whose number may by now be that of a file of its own.
  [[nodiscard]] bool has_file() const { return process_ == getpid() && !file_.lost(); }

  [[nodiscard]] off_t offset_of(os::Range pages) const {
    return static_cast<off_t>(pages.begin - range_.begin);
  }

  bool map_file(os::Range pages, int protection) {
    return os::raw::map(pages, protection, MAP_SHARED | MAP_FIXED | MAP_NORESERVE, file_.get(),
                        offset_of(pages)) != -1 &&
           os::raw::advise(pages, MADV_DONTFORK) == 0;
  }

  // Gives a freed block's pages back to the system. Mapping them anew undoes whatever the program
  // has protected, advised, locked or mapped there, as glibc's munmap of a large block does.
  void recycle(uintptr_t begin) {
    const os::Range pages{begin, begin + blocks_.extract(begin).mapped().size};
    if (!has_file()) return;
    const bool usable = map_file(pages, PROT_READ | PROT_WRITE);
    const os::NoCancel no_cancel;
    fallocate(file_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(pages),
              static_cast<off_t>(pages.size()));
    if (!usable) return;
    try {
      free_.give(pages);
    } catch (const std::bad_alloc&) {
      // Only the addresses are lost.
    }
  }

  const pid_t process_ = getpid();
  os::Fd file_;  // Exports finds the file through it.
  struct stat identity_ {};
  os::Range range_;
  os::Range used_;
  uint64_t serial_ = 0;
  MappedResource pages_;
  std::pmr::unsynchronized_pool_resource records_{&pages_};
  FreeRanges free_{&records_};
  Blocks blocks_{&records_};
};

// The arena and its addresses, which `mutex` guards. It has no destructor, since blocks may be
// freed at any point of the process's exit.
struct State {
  std::mutex mutex;
  os::Range reserved;  // For this process's arena: the addresses that no ancestor has used.
  bool tried_to_reserve = false;
  bool keep = true;
  Arena* arena = nullptr;
  alignas(Arena) std::array<std::byte, sizeof(Arena)> storage{};
};
constinit State state;

// Holds `state.mutex` for a scope, and restores errno, as free() and posix_memalign() must.
class Entered {
 public:
  Entered() = default;
  ~Entered() { errno = error_; }
  Entered(const Entered&) = delete;
  Entered& operator=(const Entered&) = delete;

 private:
  const int error_ = errno;
  const std::lock_guard<std::mutex> lock_{state.mutex};
};

// Reserves the unmapped parts of `range`, in a child whose parent has asked by MADV_DOFORK that it
// inherit some blocks.
void reserve_gaps(os::Range range) {
  const os::NoCancel no_cancel;
  uintptr_t gap = range.begin;
  os::Maps().for_each(range, [&](const os::Vma& vma) {
    reserve({std::exchange(gap, vma.range.end), vma.range.begin});
  });
  reserve({gap, range.end});
}

// The empty asm prevents a tail call: TSan knows the library's calls by their return address.
void unlock_after_fork() {
  state.mutex.unlock();
  asm volatile("");
}

// The child reserves the hole that the arena has left, so that nothing else is ever taken for a
// block. Its own arena will lie behind its parent's blocks.
void start_child() {
  if (const Arena* parents = std::exchange(state.arena, nullptr)) {
    const bool kept = reserve(parents->range()) == parents->range();
    if (!kept) reserve_gaps(parents->range());
    const uintptr_t unused = bounds.begin + bounds.size.load(std::memory_order_relaxed);
    state.reserved = kept ? os::Range{unused, state.reserved.end} : os::Range{};
  }
  unlock_after_fork();
}

// Before other constructors, so that no other handler maps anything into the hole first.
[[gnu::constructor(101)]] void watch_forks() {
  pthread_atfork([] { state.mutex.lock(); }, unlock_after_fork, start_child);
}

// The arena, which is made at first use; null if no addresses can be had. The caller holds the
// mutex. Throws std::bad_alloc.
Arena* arena_on_demand() {
  if (!std::exchange(state.tried_to_reserve, true)) {
    state.reserved = reserve_arena();
    bounds.begin = state.reserved.begin;
  }
  if (!state.arena && !state.reserved.empty()) {
    state.arena = new (state.storage.data()) Arena(state.reserved);
  }
  return state.arena;
}

// Ends an arena that is empty and not kept. Its addresses stay reserved for the next arena. The
// caller holds the mutex.
void end_arena_if_unused() {
  if (state.keep || !state.arena || !state.arena->empty()) return;
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  if (os::raw::map(state.arena->range(), PROT_NONE, kFlags) != -1)
    std::destroy_at(std::exchange(state.arena, nullptr));
}

// Keeps the reserved addresses that hold no blocks out of mlockall, so that they do not count
// against RLIMIT_MEMLOCK. This uses the heap, so the caller does not hold the mutex.
void hide_unused_from_mlockall() {
  if (state.reserved.empty()) return;
  const os::InLibrary in_library;
  try {
    os::SparseMappings sparse;
    const os::Range ancestors{bounds.begin, state.reserved.begin};
    if (!ancestors.empty()) sparse.add(ancestors);
    // Relaxed: the caller has held the mutex, and a thread that grows the arena further comes here.
    sparse.add({bounds.begin + bounds.size.load(std::memory_order_relaxed), state.reserved.end});
  } catch (const std::bad_alloc&) {
    // mlockall will count them, and may fail.
  }
}

// A child starts with no sparse mappings. Registered this late, the handler runs after the ones
// that empty that list and unlock the heap.
void hide_unused_in_children() {
  static constinit std::atomic_flag registered;
  // Relaxed: the flag only picks the one thread that registers.
  if (registered.test_and_set(std::memory_order_relaxed)) return;
  pthread_atfork(nullptr, nullptr, hide_unused_from_mlockall);
}

}  // namespace

void* allocate(size_t size, size_t alignment) {
  void* block = nullptr;
  try {
    bool grown = false;
    {
      const Entered entered;
      // Relaxed, twice: the size changes only under the mutex.
      const size_t before = bounds.size.load(std::memory_order_relaxed);
      if (Arena* arena = arena_on_demand()) block = arena->allocate(size, alignment);
      grown = bounds.size.load(std::memory_order_relaxed) != before;
    }
    if (grown) {
      hide_unused_from_mlockall();
      hide_unused_in_children();
    }
  } catch (const std::bad_alloc&) {
    // The caller has another allocator.
  }
  return block;
}

size_t size_of(const void* block) {
  const Entered entered;
  const Arena::Block* found = state.arena ? state.arena->find(block) : nullptr;
  return found ? found->size : 0;
}

void release(void* block) {
  size_t size = 0;
  {
    const Entered entered;
    const Arena::Block* found = state.arena ? state.arena->find(block) : nullptr;
    if (!found) return;
    if (found->pins == 0) {
      state.arena->release(block);
      return end_arena_if_unused();
    }
    size = found->size;
  }
  // A registration cache, such as UCX's, keeps an MR until its hooks in libc hear that the pages
  // have gone, so the block would stay pinned for good. This call tells the hooks. Shared pages
  // keep their contents.
  const int error = errno;
  madvise(block, size, MADV_DONTNEED);
  errno = error;
  const Entered entered;
  if (state.arena) state.arena->release(block);
  end_arena_if_unused();
}

void keep_arena(bool keep) {
  const Entered entered;
  state.keep = keep;
  end_arena_if_unused();
}

bool is_arena(const os::Vma& vma) {
  const Entered entered;
  return state.arena && state.arena->is_file(vma.device, vma.inode);
}

void FreePages::operator()(void* block) const { owns(block) ? release(block) : std::free(block); }

Pages allocate_pages(size_t size) {
  Pages block(allocate(size, os::page_size()));
  if (!block) block.reset(std::aligned_alloc(os::page_size(), os::page_ceiling(size)));
  if (!block) throw std::bad_alloc();
  return block;
}

Pin::Pin(os::Range range) {
  if (range.empty() || !owns(range.data())) return;
  const Entered entered;
  if (!state.arena) return;
  range_ = range;
  serial_ = state.arena->pin(range);
}

Pin::~Pin() {
  if (range_.empty()) return;
  const Entered entered;
  if (state.arena) state.arena->unpin(range_, serial_);
}

}  // namespace hv::mr::shareable
