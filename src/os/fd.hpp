// Owned file descriptors.
#pragma once

#include <cstdint>
#include <utility>

namespace hv::os {

class Fd {
 public:
  Fd() = default;
  // Takes over `fd`. A negative one, as a failed call returns it, makes an empty Fd.
  explicit Fd(int fd) : fd_(fd) {}
  // Likewise, for a descriptor that a forked child must not keep, such as a bound socket.
  static Fd uninherited(int fd);

  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Unlike eventfd_write(), this is no cancellation point.
void add_to_eventfd(const Fd& eventfd, uint64_t amount);

// For a forked child, which then must never destroy the Fds that it inherited.
void close_uninherited();

}  // namespace hv::os
