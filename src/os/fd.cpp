#include "os/fd.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <cerrno>
#include <cstdint>

#include <algorithm>
#include "os/thread.hpp"

namespace hv::os {
namespace {

// All eventfds, timerfds and epolls have one inode, so we also mark the open file, by F_SETSIG.
// That has no effect without O_ASYNC (fcntl(2)), and neither Linux nor programs use this signal.
// An O_PATH descriptor takes no mark.
constexpr int kMark = SIGSTKFLT;

// The uninherited descriptors. A bitmap, since a fork handler can neither take a lock nor trust a
// container. It spans the kernel's default limit. Relaxed: fork itself orders the child's view.
constexpr int kTracked = 1 << 20;
std::array<std::atomic<uint64_t>, kTracked / 64> listed;
std::atomic<bool> any_listed;

uint64_t bit(int fd) { return uint64_t{1} << (fd % 64); }

void unlist(int fd) {
  if (fd < kTracked) listed[fd / 64].fetch_and(~bit(fd), std::memory_order_relaxed);
}

template <class Callback>
void for_each_listed(Callback callback) {
  for (int first = 0; first < kTracked; first += 64) {
    for (uint64_t bits = listed[first / 64].load(std::memory_order_relaxed); bits != 0;
         bits &= bits - 1) {
      callback(first + std::countr_zero(bits));
    }
  }
}

bool has_mark(int fd) { return fcntl(fd, F_GETSIG) == kMark; }
bool takes_no_mark(int fd) { return fcntl(fd, F_GETSIG) < 0 && fcntl(fd, F_GETFD) >= 0; }

}  // namespace

Fd Fd::guarded(int fd) {
  Fd made(fd);
  struct stat file {};
  if (fd < 0 || fstat(fd, &file) != 0) return made;
  made.inode_ = file.st_ino;
  made.guard_ = fcntl(fd, F_SETSIG, kMark) == 0 ? Guard::kInodeAndMark : Guard::kInode;
  return made;
}

Fd Fd::uninherited(int fd) {
  Fd made = guarded(fd);
  if (fd >= 0 && fd < kTracked) {
    any_listed.store(true, std::memory_order_relaxed);
    listed[fd / 64].fetch_or(bit(fd), std::memory_order_relaxed);
  }
  return made;
}

bool Fd::lost() const {
  if (fd_ < 0 || guard_ == Guard::kNone) return false;
  if (guard_ == Guard::kInodeAndMark && !has_mark(fd_)) return true;
  struct stat file {};
  return fstat(fd_, &file) == 0 ? file.st_ino != inode_ : errno == EBADF;
}

Fd::~Fd() {
  if (fd_ < 0) return;
  const NoCancel no_cancel;
  const int error = errno;
  if (!lost()) {
    unlist(fd_);
    close(fd_);
  }
  errno = error;
}

Fd open_memfd(const std::string& link, std::string_view name, Fd (*own)(int)) {
  const std::string wanted = "/memfd:" + std::string(name) + " (deleted)";
  const auto is_wanted = [&](const std::string& path) {
    std::string target(wanted.size() + 1, '\0');
    target.resize(std::max<ssize_t>(readlink(path.c_str(), target.data(), target.size()), 0));
    return target == wanted;
  };
  if (!is_wanted(link)) return {};
  // The process may put another file under that number at any moment, so look again at ours.
  const Fd path(open(link.c_str(), O_PATH | O_CLOEXEC));
  const std::string ours = "/proc/thread-self/fd/" + std::to_string(path.get());
  return is_wanted(ours) ? own(open(ours.c_str(), O_RDWR | O_CLOEXEC)) : Fd();
}

void add_to_eventfd(const Fd& eventfd, uint64_t amount) {
  syscall(SYS_write, eventfd.get(), &amount, sizeof amount);
}

void close_uninherited() {
  if (!any_listed.exchange(false, std::memory_order_relaxed)) return;
  const NoCancel no_cancel;
  const int error = errno;
  // A descriptor that takes no mark counts as ours only if the program has closed none of the
  // marked ones.
  bool all_kept = true;
  for_each_listed([&](int fd) { all_kept &= has_mark(fd) || takes_no_mark(fd); });
  for_each_listed([&](int fd) {
    unlist(fd);
    if (all_kept || has_mark(fd)) close(fd);
  });
  errno = error;
}

}  // namespace hv::os
