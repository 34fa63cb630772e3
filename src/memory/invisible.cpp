#include "memory/invisible.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <memory>
#include <optional>

#include "memory/arena.hpp"
#include "memory/page_mover.hpp"
#include "os/segment.hpp"
#include "os/thread.hpp"

namespace hv::memory {
namespace {

using os::Range;

constexpr int kDontneedLocked = 24;  // MADV_DONTNEED_LOCKED, since Linux 5.18.

os::Relaxed<bool> probe_arrived;

Range pages_at(void* address, size_t length) {
  const auto begin = reinterpret_cast<uintptr_t>(address);
  return {begin, begin + os::page_ceiling(length)};
}

// A private mapping of the segment, which a move back may leave, refuses MADV_FREE.
int discard(Madvise next, Range pages, int advice) {
  const int result = next(pages.data(), pages.size(), advice);
  if (result == 0 || errno != EINVAL || advice != MADV_FREE) return result;
  return next(pages.data(), pages.size(), MADV_DONTNEED);
}

// Moving pages cuts one mapping into several, which mremap refuses to take together. Returns the
// last of them, if `pages` could be such a run.
std::optional<os::Vma> last_piece(os::Maps& maps, Range pages, const Arena* arena) {
  std::optional<os::Vma> last;
  size_t found = 0;
  maps.for_each(pages, [&](const os::Vma& vma) {
    if (!vma.shared || (arena && arena->holds(vma))) found += vma.range.size();
    last = vma;
  });
  return found == pages.size() ? last : std::nullopt;
}

void* remap_pieces(Mremap next, Range old, size_t size, int flags, void* target,
                   const Arena* arena) {
  const auto fail = [](int error) { return errno = error, MAP_FAILED; };
  os::Maps maps;
  const std::optional<os::Vma> last = last_piece(maps, old, arena);
  if (!last) return fail(EFAULT);
  const bool fixed = flags & MREMAP_FIXED;
  if (fixed && (!(flags & MREMAP_MAYMOVE) || !(pages_at(target, size) & old).empty())) {
    return fail(EINVAL);
  }
  if (!fixed) {
    void* end = reinterpret_cast<void*>(old.end);
    if (mmap(end, size - old.size(), last->protection, kPrivateZeros | MAP_FIXED_NOREPLACE, -1,
             0) == end) {
      return old.data();
    }
    if (!(flags & MREMAP_MAYMOVE)) return fail(ENOMEM);
  }
  void* place = mmap(fixed ? target : nullptr, size, last->protection,
                     kPrivateZeros | (fixed ? MAP_FIXED : 0), -1, 0);
  if (place == MAP_FAILED) return place;
  if (arena) arena->note_relocation();

  const Range kept{old.begin, old.begin + std::min(size, old.size())};
  bool moved = true;
  maps.rewind();
  maps.for_each(kept, [&](const os::Vma& vma) {
    std::byte* to = static_cast<std::byte*>(place) + (vma.range.begin - old.begin);
    moved &= next(vma.range.data(), vma.range.size(), vma.range.size(),
                  MREMAP_MAYMOVE | MREMAP_FIXED, to) == to;
  });
  if (kept.end < old.end) munmap(reinterpret_cast<void*>(kept.end), old.end - kept.end);
  return moved ? place : MAP_FAILED;
}

// The first page of a private copy of moved pages, which waits for a fork.
struct Snapshot {
  Snapshot* next;
  os::Vma vma;

  [[nodiscard]] Range whole() const {
    const auto begin = reinterpret_cast<uintptr_t>(this);
    return {begin, begin + os::page_size() + vma.range.size()};
  }
  [[nodiscard]] Range copy() const { return {whole().begin + os::page_size(), whole().end}; }
};

struct Fork {
  alignas(Arena::Reader) std::array<std::byte, sizeof(Arena::Reader)> reader;
  Snapshot* snapshots;
};
thread_local Fork forking;

void drop_snapshots() {
  while (const Snapshot* snapshot = forking.snapshots) {
    forking.snapshots = snapshot->next;
    os::raw::unmap(snapshot->whole());
  }
}

}  // namespace

int advise(Madvise next, void* address, size_t length, int advice) {
  if (!address && length == 0) probe_arrived = true;
  const Range pages = pages_at(address, length);
  if ((advice != MADV_DONTNEED && advice != MADV_FREE && advice != kDontneedLocked) ||
      !Arena::ever_used() || pages.empty() || pages.begin != os::page_floor(pages.begin)) {
    return next(address, length, advice);
  }
  const os::NoCancel no_cancel;
  const Arena::Reader reader;
  const Arena* arena = reader.arena();
  if (!arena || !arena->may_hold(pages)) return discard(next, pages, advice);

  // MADV_FREE may discard at once. On moved pages this drops only our view, and checks the range.
  const int result = next(address, length, advice == MADV_FREE ? MADV_DONTNEED : advice);
  const int error = errno;
  if (result != 0 && error != ENOMEM) return result;
  os::Maps maps;
  if (!maps) return errno = EAGAIN, -1;
  maps.for_each(pages, [&](const os::Vma& vma) {
    if (arena->holds(vma)) os::punch_hole(arena->fd(), vma.offset, vma.range.size());
  });
  errno = error;
  return result;
}

void* remap(Mremap next, void* address, size_t old_size, size_t new_size, int flags, void* target) {
  const Range old = pages_at(address, old_size);
  const size_t size = os::page_ceiling(new_size);
  const bool stays = size <= old.size() && !(flags & MREMAP_FIXED);
  if (!Arena::ever_used() || stays || old.empty() || size == 0 ||
      old.begin != os::page_floor(old.begin) || (flags & ~(MREMAP_MAYMOVE | MREMAP_FIXED))) {
    return next(address, old_size, new_size, flags, target);
  }
  const os::NoCancel no_cancel;
  const Arena::Reader reader;
  const Arena* arena = reader.arena();
  bool holds_moved = false;
  if (arena && arena->may_hold(old)) {
    os::Maps().for_each(old, [&](const os::Vma& vma) { holds_moved |= arena->holds(vma); });
  }
  if (!holds_moved) {
    void* result = next(address, old_size, new_size, flags, target);
    if (result != MAP_FAILED || errno != EFAULT) return result;
  }
  return remap_pieces(next, old, size, flags, target, arena);
}

void before_fork() {
  // The child cannot copy the pages itself: by then the parent is storing to them again.
  const Arena* arena = (new (forking.reader.data()) Arena::Reader)->arena();
  if (!arena) return;
  const os::NoCancel no_cancel;
  os::Maps().for_each(os::kAllAddresses, [&](const os::Vma& vma) {
    if (!arena->holds(vma)) return;
    const intptr_t place = os::raw::map({0, os::page_size() + vma.range.size()},
                                        PROT_READ | PROT_WRITE, kPrivateZeros | MAP_NORESERVE);
    if (place == -1) {
      os::raw::advise(vma.range, MADV_DONTFORK);  // Better absent than shared, as on hardware.
      return;
    }
    forking.snapshots = new (reinterpret_cast<void*>(place)) Snapshot{forking.snapshots, vma};
    read_segment(arena->fd(), vma.offset, forking.snapshots->copy());
  });
}

void after_fork_in_parent() {
  drop_snapshots();
  std::destroy_at(std::launder(reinterpret_cast<Arena::Reader*>(forking.reader.data())));
}

void after_fork_in_child() {
  for (const Snapshot* snapshot = forking.snapshots; snapshot; snapshot = snapshot->next) {
    const os::Vma& vma = snapshot->vma;
    os::raw::move(snapshot->copy(), vma.range.begin);
    syscall(SYS_mprotect, vma.range.begin, vma.range.size(), vma.protection);
  }
  drop_snapshots();
  Arena::forget_parent();
}

bool shim_in_place() {
  const auto first = reinterpret_cast<Madvise>(dlsym(RTLD_DEFAULT, "madvise"));
  if (first) first(nullptr, 0, MADV_NORMAL);
  return probe_arrived;
}

}  // namespace hv::memory
