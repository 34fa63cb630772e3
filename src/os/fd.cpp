#include "os/fd.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>

#include "os/thread.hpp"

namespace hv::os {
namespace {

// A bitmap, since a fork handler can neither take a lock nor trust a container. It spans the
// kernel's default ceiling for descriptors. Relaxed: fork itself orders the child's view.
constexpr int kTracked = 1 << 20;
std::array<std::atomic<uint64_t>, kTracked / 64> marked;
std::atomic<bool> any_marked;

uint64_t bit(int fd) { return uint64_t{1} << (fd % 64); }

}  // namespace

Fd Fd::uninherited(int fd) {
  if (fd >= 0 && fd < kTracked) {
    any_marked.store(true, std::memory_order_relaxed);
    marked[fd / 64].fetch_or(bit(fd), std::memory_order_relaxed);
  }
  return Fd(fd);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  if (fd_ < kTracked) marked[fd_ / 64].fetch_and(~bit(fd_), std::memory_order_relaxed);
  const NoCancel no_cancel;
  const int error = errno;
  close(fd_);
  errno = error;
}

void add_to_eventfd(const Fd& eventfd, uint64_t amount) {
  syscall(SYS_write, eventfd.get(), &amount, sizeof amount);
}

void close_uninherited() {
  if (!any_marked.exchange(false, std::memory_order_relaxed)) return;
  for (int first = 0; first < kTracked; first += 64) {
    while (const uint64_t bits = marked[first / 64].load(std::memory_order_relaxed)) {
      const Fd closed(first + std::countr_zero(bits));
    }
  }
}

}  // namespace hv::os
