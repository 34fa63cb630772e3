// Owned file descriptors.
//
// A program may close descriptors that it knows nothing of, as a daemon does, and then get their
// numbers for files of its own. So those that outlast a call are guarded: they are closed only
// while their number still stands for the same open file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace hv::os {

class Fd {
 public:
  Fd() = default;
  // Takes over `fd`. A negative one, as a failed call returns it, makes an empty Fd.
  explicit Fd(int fd) : fd_(fd) {}
  // Takes over a descriptor that outlasts the current call, and guards it.
  static Fd guarded(int fd);
  // As guarded(), and a forked child closes it. For a bound socket, say, whose name would outlive
  // us.
  static Fd uninherited(int fd);

  Fd(Fd&& other) noexcept
      : fd_(std::exchange(other.fd_, -1)), guard_(other.guard_), inode_(other.inode_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(guard_, other.guard_);
    std::swap(inode_, other.inode_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  // True if the descriptor is guarded, and the program has closed it.
  [[nodiscard]] bool lost() const;

 private:
  enum class Guard : uint8_t { kNone, kInode, kInodeAndMark };

  int fd_ = -1;
  Guard guard_ = Guard::kNone;
  uint64_t inode_ = 0;
};

// Opens a process's memfd for reading and writing, through its link in /proc/PID/fd. Empty unless
// the file is a memfd with this name: merely opening another kind of file may have an effect.
Fd open_memfd(const std::string& link, std::string_view name, Fd (*own)(int) = Fd::guarded);

// Unlike eventfd_write(), this is no cancellation point.
void add_to_eventfd(const Fd& eventfd, uint64_t amount);

// Closes the uninherited descriptors in a forked child, which must then never destroy the Fds that
// it inherited.
void close_uninherited();

}  // namespace hv::os
