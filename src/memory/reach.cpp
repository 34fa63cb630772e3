#include "memory/reach.hpp"

#include <sys/uio.h>

#include "os/segment.hpp"

namespace hv::memory {
namespace {

// Leaves the program most of the kernel's 65,530 mappings. Past it, peers are reached by copying.
constexpr unsigned kMaxWindows = 16384;
std::atomic<unsigned> open_windows;  // Relaxed: only a count.

}  // namespace

bool fault_in(os::Range bytes, bool write) {
  const os::Range pages{os::page_floor(bytes.begin), os::page_ceiling(bytes.end)};
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (bytes.empty() || os::raw::advise(pages, advice) == 0) return true;
  // Before Linux 5.14, which refuses even an empty range, we learn only whether they are mapped.
  return os::raw::advise({}, advice) != 0 &&
         syscall(SYS_msync, pages.begin, pages.size(), MS_ASYNC) == 0;
}

Reach::Reach(pid_t process, int segment_fd, const SpanTable& spans, bool own)
    : process_(process),
      own_(own),
      segment_fd_(segment_fd),
      spans_(spans),
      table_(os::Mapping::zeroed(sizeof(Window) * kMaxSpans)) {}

Reach::~Reach() {
  for (uint32_t i = 0; i < windows_used_; ++i) {
    if (windows()[i].mapping) open_windows.fetch_sub(1, std::memory_order_relaxed);
    windows()[i].~Window();
  }
}

[[gnu::noinline]] const Reach::Window& Reach::open_window(uint64_t span) {
  const auto index = static_cast<uint32_t>(span % kMaxSpans);
  Window& view = windows()[index];
  const std::lock_guard lock(opening_);
  if (index == 0 || view.span.load(std::memory_order_relaxed) == span) return view;

  // Nobody uses the old window: its span was freed only after all visits to its regions.
  if (view.mapping) open_windows.fetch_sub(1, std::memory_order_relaxed);
  view.mapping = {};
  view.pages = {};
  const uint64_t address = spans_[index].address;
  const uint64_t length = spans_[index].length;
  const uint64_t offset = spans_[index].offset;
  if (offset < os::kSegmentSize && length <= os::kSegmentSize - offset &&
      open_windows.load(std::memory_order_relaxed) < kMaxWindows) {
    // It starts a page early, which tells a window on our own segment from the moved pages.
    view.mapping =
        os::Mapping::shared(segment_fd_, offset - os::page_size(), length + os::page_size());
  }
  if (view.mapping) {
    open_windows.fetch_add(1, std::memory_order_relaxed);
    view.pages = {address, address + length};
    view.first = view.mapping.data() + os::page_size();
  }
  windows_used_ = std::max(windows_used_, index + 1);
  view.span.store(span, std::memory_order_release);  // Pairs with the acquire in window().
  return view;
}

[[gnu::noinline]] int Reach::transfer(bool write, const Extent& remote, std::byte* local,
                                      size_t length) {
  // Inline data is not registered, so another thread may be moving its page, which would fail the
  // system call.
  std::array<std::byte, kLongestUnregistered> bounce;
  if (write && length <= bounce.size()) {
    std::copy_n(local, length, bounce.data());
    local = bounce.data();
  }
  const os::Range whole{remote.address, remote.address + length};
  const Window& view = window(remote.span);
  const os::Range middle = whole & view.pages;
  if (middle.empty()) return system_copy(write, whole.begin, local, length);

  const size_t head = middle.begin - whole.begin;
  if (const int error = system_copy(write, whole.begin, local, head)) return error;
  std::byte* place = view.first + (middle.begin - view.pages.begin);
  copy_in_order(write ? place : local + head, write ? local + head : place, middle.size());
  return system_copy(write, middle.end, local + head + middle.size(), whole.end - middle.end);
}

int Reach::system_copy(bool write, uint64_t remote, std::byte* local, size_t length) const {
#ifndef __x86_64__
  // Elsewhere the kernel's stores to two pieces may be seen in either order.
  if (write && length > 8) {
    if (const int error = system_copy_pieces(write, remote, local, length - 8)) return error;
    return system_copy_pieces(write, remote + length - 8, local + length - 8, 8);
  }
#endif
  return system_copy_pieces(write, remote, local, length);
}

int Reach::system_copy_pieces(bool write, uint64_t remote, std::byte* local, size_t length) const {
  follow_earlier_copies();
  // One call moves under 2 GiB, and stops at the first page that is missing.
  while (length > 0) {
    // The kernel's copy has no order within one piece, so the last bytes are a piece of their own.
    const size_t tail = length > 8 ? 8 : 0;
    const std::array<iovec, 2> ours{{{local, length - tail}, {local + length - tail, tail}}};
    const iovec theirs{reinterpret_cast<void*>(remote), length};
    const ssize_t done = (write ? process_vm_writev : process_vm_readv)(
        process_, ours.data(), tail ? 2 : 1, &theirs, 1, 0);
    if (done < 0 && errno != EFAULT && own_) {
      // A sandbox refuses the call, which served only to survive memory that has been unmapped.
      auto* place = reinterpret_cast<std::byte*>(remote);
      copy_in_order(write ? place : local, write ? local : place, length);
      return 0;
    }
    if (done <= 0) return done < 0 ? errno : EFAULT;
    remote += done;
    local += done;
    length -= done;
  }
  return 0;
}

}  // namespace hv::memory
