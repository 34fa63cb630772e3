#include "os/mapping.hpp"

namespace hv::os {

Mapping::Mapping(int flags, int fd, uint64_t offset, size_t size) {
  // Under mlockall a usable mapping would be filled at once, so it starts without access.
  void* start = mmap(nullptr, size, PROT_NONE, flags | MAP_NORESERVE, fd, offset);
  if (start == MAP_FAILED) return;
  const Range range{reinterpret_cast<uintptr_t>(start), reinterpret_cast<uintptr_t>(start) + size};
  munlock(start, size);
  raw::advise(range, MADV_DONTFORK);
  raw::advise(range, MADV_DONTDUMP);
  if (mprotect(start, size, PROT_READ | PROT_WRITE) == 0) {
    range_ = range;
  } else {
    munmap(start, size);
  }
}

Mapping Mapping::shared(int fd, uint64_t offset, size_t size) {
  return {MAP_SHARED, fd, offset, size};
}

Mapping Mapping::zeroed(size_t size) { return {MAP_PRIVATE | MAP_ANONYMOUS, -1, 0, size}; }

Mapping::~Mapping() {
  if (*this) munmap(range_.data(), range_.size());
}

}  // namespace hv::os
