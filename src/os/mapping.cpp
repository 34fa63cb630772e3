#include "os/mapping.hpp"

#include "os/error.hpp"
#include "os/memory_lock.hpp"
#include "os/valgrind.hpp"

namespace hv::os {
namespace {

// After mlockall(MCL_FUTURE) a new mapping is locked, and all of it counts against RLIMIT_MEMLOCK.
void* map_unlocked(size_t size, int protection, int flags, int fd, uint64_t offset) {
  void* start = mmap(nullptr, size, protection, flags, fd, offset);
  if (start != MAP_FAILED) munlock(start, size);
  if (start != MAP_FAILED || errno != EAGAIN) return start;
  // Map one page, unlock it and grow it: an unlocked mapping stays unlocked as it grows.
  void* page = mmap(nullptr, page_size(), protection, flags, fd, offset);
  if (page == MAP_FAILED) return page;
  munlock(page, page_size());
  start = mremap(page, page_size(), size, MREMAP_MAYMOVE);
  if (start == MAP_FAILED) munmap(page, page_size());
  return start;
}

}  // namespace

Mapping::Mapping(int flags, int fd, uint64_t offset, size_t size) {
  // Under mlockall a usable mapping would be filled at once, so it starts without access.
  int protection = PROT_NONE;
  // Valgrind follows an mprotect byte by byte, and its search for leaks would fill a sparse file.
  // It passes over pages that are only writable, which the processor can read all the same.
  if (valgrind::running()) protection = flags & MAP_SHARED ? PROT_WRITE : PROT_READ | PROT_WRITE;
  SparseMappings sparse;
  void* start = map_unlocked(size, protection, flags | MAP_NORESERVE, fd, offset);
  if (start == MAP_FAILED) return;
  const Range range{reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + size};
  raw::advise(range, MADV_DONTFORK);
  raw::advise(range, MADV_DONTDUMP);
  if (protection != PROT_NONE || mprotect(start, size, PROT_READ | PROT_WRITE) == 0) {
    sparse.add(range.pages());
    range_ = range;
  } else {
    munmap(start, size);
  }
}

Mapping Mapping::shared(int fd, uint64_t offset, size_t size) {
  return {MAP_SHARED, fd, offset, size};
}

Mapping Mapping::zeroed(size_t size) {
  Mapping made(MAP_PRIVATE | MAP_ANONYMOUS, -1, 0, size);
  if (!made) throw Error(errno, "mmap");
  return made;
}

Mapping::~Mapping() {
  if (!*this) return;
  SparseMappings sparse;
  sparse.remove(range_.pages());
  munmap(range_.data(), range_.size());
}

void Mapping::wipe_on_fork() const {
  raw::advise(range_, MADV_WIPEONFORK);
  raw::advise(range_, MADV_DOFORK);
}

}  // namespace hv::os
