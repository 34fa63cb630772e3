#include "memory/page_mover.hpp"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>

#include <array>
#include <cerrno>

#include "os/segment.hpp"
#include "os/thread.hpp"

namespace hv::memory {
namespace {

using os::Range;

// Pages go in steps of this many, so that a large region never needs twice its size.
constexpr size_t kStepPages = 1024;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;

Range step_at(uintptr_t begin, Range whole) {
  return {begin, std::min(begin + kStepPages * os::page_size(), whole.end)};
}

// While the result is open, a thread that stores to `pages` waits. Empty if that cannot be had.
os::Fd guard(Range pages, uint64_t mode, uint64_t features) {
  os::Fd fd = os::Fd::uninherited(
      static_cast<int>(syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY)));
  uffdio_api api{.api = UFFD_API, .features = features};
  uffdio_register watch{.range = {pages.begin, pages.size()}, .mode = mode};
  uffdio_writeprotect protect{.range = watch.range, .mode = UFFDIO_WRITEPROTECT_MODE_WP};
  if (!fd || ioctl(fd.get(), UFFDIO_API, &api) != 0 ||
      ioctl(fd.get(), UFFDIO_REGISTER, &watch) != 0 ||
      ioctl(fd.get(), UFFDIO_WRITEPROTECT, &protect) != 0) {
    return {};
  }
  return fd;
}

// A new mapping is not locked, so this locks it as the old one was.
class KeepLocked {
 public:
  // msync refuses to invalidate locked pages, and does nothing to others.
  explicit KeepLocked(Range pages)
      : pages_(pages),
        locked_(syscall(SYS_msync, pages.begin, pages.size(), MS_INVALIDATE) != 0 &&
                errno == EBUSY) {}
  ~KeepLocked() {
    if (locked_) syscall(SYS_mlock, pages_.begin, pages_.size());
  }
  KeepLocked(const KeepLocked&) = delete;
  KeepLocked& operator=(const KeepLocked&) = delete;

 private:
  Range pages_;
  bool locked_;
};

// Raw, since a sanitizer would object to the program's red zones and freed blocks in these pages.
bool copy_all(long call, int fd, Range bytes, uint64_t offset) {
  while (!bytes.empty()) {
    const long done = syscall(call, fd, bytes.begin, bytes.size(), offset);
    if (done <= 0) return false;
    bytes.begin += done;
    offset += done;
  }
  return true;
}

// Untouched pages need no copy, and under the guard reading one would fail.
bool write_touched(Range step, const os::Fd& pagemap, int segment_fd, uint64_t offset) {
  constexpr uint64_t kPresentOrSwapped = uint64_t{3} << 62;
  const size_t page = os::page_size();
  const size_t count = step.size() / page;
  std::array<uint64_t, kStepPages> entries;
  const auto bytes = static_cast<ssize_t>(count * sizeof(uint64_t));
  if (pread(pagemap.get(), entries.data(), bytes, step.begin / page * sizeof(uint64_t)) != bytes) {
    return false;
  }
  for (size_t first = 0, end = 0; first < count; first = end + 1) {
    for (end = first; end < count && (entries[end] & kPresentOrSwapped);) ++end;
    const Range run{step.begin + first * page, step.begin + end * page};
    if (!copy_all(SYS_pwrite64, segment_fd, run, offset + first * page)) return false;
  }
  return true;
}

// Calls `visit` with each part of `pages` for which the segment holds data, and that part's offset.
template <class Visit>
void for_each_data(int segment_fd, uint64_t offset, Range pages, Visit visit) {
  const auto end = static_cast<off_t>(offset + pages.size());
  for (auto from = static_cast<off_t>(offset); from < end;) {
    const off_t data = lseek(segment_fd, from, SEEK_DATA);
    if (data < 0 || data >= end) return;
    from = std::min(lseek(segment_fd, data, SEEK_HOLE), end);
    if (from <= data) return;
    const Range run{pages.begin + (data - offset), pages.begin + (from - offset)};
    for (Range step = step_at(run.begin, run); !step.empty(); step = step_at(step.end, run)) {
      visit(step, offset + (step.begin - pages.begin));
    }
  }
}

// With nobody to see the empty pages. A fresh mapping merges with its neighbours, as it was.
bool restore_in_place(const os::Vma& moved, int segment_fd) {
  if (os::raw::map(moved.range, kReadWrite, kPrivateZeros | MAP_FIXED) == -1) return false;
  for_each_data(segment_fd, moved.offset, moved.range, [&](Range step, uint64_t offset) {
    copy_all(SYS_pread64, segment_fd, step, offset);
    os::punch_hole(segment_fd, offset, step.size());
  });
  return true;
}

// Builds the pages aside and swaps them in. Returns what is left to do.
Range restore_guarded(const os::Vma& moved, int segment_fd) {
  Range left = moved.range;
  const os::Fd held = guard(left, UFFDIO_REGISTER_MODE_WP, UFFD_FEATURE_WP_HUGETLBFS_SHMEM);
  const intptr_t aside = held ? os::raw::map({0, left.size()}, kReadWrite, kPrivateZeros) : -1;
  if (aside == -1) return left;
  const auto copy_of = [&](Range part) {
    const uintptr_t begin = aside + (part.begin - moved.range.begin);
    return Range{begin, begin + part.size()};
  };
  const auto swap_in = [&](uintptr_t end) {
    const Range part{left.begin, end};
    if (part.empty() || os::raw::move(copy_of(part), part.begin) == -1) return;
    os::punch_hole(segment_fd, moved.within(part).offset, part.size());
    left.begin = end;
  };
  for_each_data(segment_fd, moved.offset, moved.range, [&](Range step, uint64_t offset) {
    copy_all(SYS_pread64, segment_fd, copy_of(step), offset);
    if (step.end - left.begin >= kStepPages * os::page_size()) swap_in(step.end);
  });
  swap_in(left.end);
  if (!left.empty()) os::raw::unmap(copy_of(left));
  return left;
}

// Needs no guard: a private mapping of the same pages shows every store, before and after.
void restore_by_private_mapping(const os::Vma& moved, int segment_fd) {
  if (os::raw::map(moved.range, kReadWrite, MAP_PRIVATE | MAP_FIXED, segment_fd, moved.offset) ==
      -1) {
    return;
  }
  for_each_data(segment_fd, moved.offset, moved.range, [&](Range step, uint64_t offset) {
    if (os::raw::advise(step, MADV_POPULATE_WRITE) == 0) {
      os::punch_hole(segment_fd, offset, step.size());
    }
  });
}

}  // namespace

size_t move_onto_segment(Range pages, int segment_fd, uint64_t offset) {
  const os::Fd pagemap(open("/proc/thread-self/pagemap", O_RDONLY | O_CLOEXEC));
  if (!pagemap) return 0;
  const KeepLocked keep_locked(pages);
  // A store to an untouched page is a missing page, not a protected one.
  const bool alone = os::only_application_thread();
  const os::Fd held =
      alone ? os::Fd() : guard(pages, UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_WP, 0);
  if (!alone && !held) return 0;

  for (Range step = step_at(pages.begin, pages); !step.empty(); step = step_at(step.end, pages)) {
    const size_t done = step.begin - pages.begin;
    if (!write_touched(step, pagemap, segment_fd, offset + done) ||
        os::raw::map(step, kReadWrite, MAP_SHARED | MAP_FIXED, segment_fd, offset + done) == -1) {
      os::punch_hole(segment_fd, offset + done, step.size());
      return done;
    }
  }
  return pages.size();
}

Restored move_back(const os::Vma& moved, int segment_fd) {
  const KeepLocked keep_locked(moved.range);
  // Freed memory may have become our stack, as a coroutine's, since it was registered.
  const bool underfoot =
      moved.range.contains(reinterpret_cast<uintptr_t>(__builtin_frame_address(0)));
  Range left = moved.range;
  if (!underfoot) {
    const bool done = os::only_application_thread() && restore_in_place(moved, segment_fd);
    left = done ? Range{} : restore_guarded(moved, segment_fd);
  }
  if (!left.empty()) restore_by_private_mapping(moved.within(left), segment_fd);
  if (moved.protection != kReadWrite) {
    syscall(SYS_mprotect, moved.range.begin, moved.range.size(), moved.protection);
  }
  return left.empty() ? Restored::kAnonymous : Restored::kOnSegment;
}

void read_segment(int segment_fd, uint64_t offset, Range to) {
  for_each_data(segment_fd, offset, to,
                [&](Range step, uint64_t at) { copy_all(SYS_pread64, segment_fd, step, at); });
}

}  // namespace hv::memory
