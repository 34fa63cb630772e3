#include "os/mapping.hpp"

#include "os/fault.hpp"
#include "os/valgrind.hpp"

namespace hv::os {

Mapping::Mapping(int flags, int fd, uint64_t offset, size_t size) {
  // Under mlockall a usable mapping would be filled at once, so it starts without access.
  int protection = PROT_NONE;
  // Valgrind follows an mprotect byte by byte, and its search for leaks would fill a sparse file.
  // It passes over pages that are only writable, which the processor can read all the same.
  if (valgrind::running()) protection = flags & MAP_SHARED ? PROT_WRITE : PROT_READ | PROT_WRITE;
  void* start = mmap(nullptr, size, protection, flags | MAP_NORESERVE, fd, offset);
  if (start == MAP_FAILED) return;
  const Range range{reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + size};
  munlock(start, size);
  raw::advise(range, MADV_DONTFORK);
  raw::advise(range, MADV_DONTDUMP);
  if (protection != PROT_NONE || mprotect(start, size, PROT_READ | PROT_WRITE) == 0) {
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
  if (!made) refuse(errno, {Reason::kSystemCall, "mmap"});
  return made;
}

Mapping::~Mapping() {
  if (*this) munmap(range_.data(), range_.size());
}

}  // namespace hv::os
