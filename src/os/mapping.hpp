// Ranges of addresses, and owned mappings.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

namespace hv::os {

inline uintptr_t page_size() { return getpagesize(); }
inline uintptr_t page_floor(uintptr_t address) { return address & ~(page_size() - 1); }
inline uintptr_t page_ceiling(uintptr_t address) { return page_floor(address + page_size() - 1); }

struct Range {
  uintptr_t begin = 0;
  uintptr_t end = 0;

  [[nodiscard]] size_t size() const { return end > begin ? end - begin : 0; }
  [[nodiscard]] bool empty() const { return end <= begin; }
  [[nodiscard]] void* data() const { return reinterpret_cast<void*>(begin); }
  [[nodiscard]] bool contains(uintptr_t address) const { return address >= begin && address < end; }
  // The whole pages that the range touches.
  [[nodiscard]] Range pages() const { return {page_floor(begin), page_ceiling(end)}; }
  Range operator&(const Range& other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  // The smallest range that covers both.
  Range operator|(const Range& other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }
  bool operator==(const Range&) const = default;
};

// Whether every page is mapped, with whatever protection. MS_ASYNC does nothing else (msync(2)).
inline bool is_mapped(Range pages) {
  return syscall(SYS_msync, pages.begin, pages.size(), MS_ASYNC) == 0;
}

// Owns a mapping of the library's. A forked child does not get it, and core dumps and mlockall
// leave it out.
class Mapping {
 public:
  Mapping() = default;
  // On failure it is empty, and errno is set.
  static Mapping shared(int fd, uint64_t offset, size_t size);
  // Throws on failure.
  static Mapping zeroed(size_t size);

  Mapping(Mapping&& other) noexcept : range_(std::exchange(other.range_, {})) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(range_, other.range_);
    return *this;
  }
  ~Mapping();

  // Gives a forked child zeros in its place, and not a hole. For private memory.
  void wipe_on_fork() const;

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(range_.data()); }
  explicit operator bool() const { return !range_.empty(); }

 private:
  Mapping(int flags, int fd, uint64_t offset, size_t size);
  Range range_;
};

// Raw system calls, which bypass libc's functions, and so the memory hooks of libraries such as
// UCX. The shim knows them by their return address. They give -1 on failure.
namespace raw {

inline intptr_t map(Range range, int protection, int flags, int fd = -1, uint64_t offset = 0) {
  return syscall(SYS_mmap, range.begin, range.size(), protection, flags, fd, offset);
}
inline intptr_t protect(Range range, int protection) {
  return syscall(SYS_mprotect, range.begin, range.size(), protection);
}
inline intptr_t unmap(Range range) { return syscall(SYS_munmap, range.begin, range.size()); }
inline intptr_t advise(Range range, int advice) {
  return syscall(SYS_madvise, range.begin, range.size(), advice);
}

}  // namespace raw
}  // namespace hv::os
