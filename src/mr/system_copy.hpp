// Copies that the kernel makes, and that give EFAULT where a plain copy would crash.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "os/fd.hpp"
#include "os/robust_mutex.hpp"

namespace hv::mr {

// The local iovecs of one system call, for up to `kPieces` pieces. The last bytes of each piece
// land last. It lives on the caller's stack.
template <size_t kPieces>
class LocalIovecs {
 public:
  void add(std::byte* local, size_t length) {
    // The kernel's copy has no order within an iovec, so the last bytes have one of their own.
    const size_t body = length > 8 ? length - 8 : 0;
    if (body > 0) iovecs_[count_++] = {local, body};
    iovecs_[count_++] = {local + body, length - body};
  }

  [[nodiscard]] std::span<const iovec> all() const { return {iovecs_.data(), count_}; }

 private:
  size_t count_ = 0;
  std::array<iovec, 2 * kPieces> iovecs_;
};

// Makes one process_vm_writev or process_vm_readv, and returns how many bytes it has moved, or
// minus an errno. A call moves under 2 GiB, and stops at the first missing page.
//
// Once nobody holds `alive`, `peer` may be another process's id. The result is then ESRCH, however
// long the caller was stopped. That takes a restartable sequence, and the result is empty if this
// thread cannot complete one.
std::optional<ssize_t> copy_by_id(pid_t peer, const os::RobustMutex& alive, bool write,
                                  std::span<const iovec> ours, std::span<const iovec> theirs);

// A peer's /proc/PID/mem, for a process that has no restartable sequences. Unlike an id, the file
// cannot come to mean another process. It is slower than copy_by_id(), and it ignores the
// protection of private pages. It is constant, and needs no lock.
class MemoryFile {
 public:
  MemoryFile() = default;
  // `peer` is from os::id_in_proc(). The file is empty if we may not open it, or the peer has died.
  MemoryFile(pid_t peer, const os::RobustMutex& alive);

  explicit operator bool() const { return static_cast<bool>(file_); }
  // As copy_by_id(), for bytes that are contiguous from `theirs` on.
  [[nodiscard]] ssize_t copy(bool write, std::span<const iovec> ours, uint64_t theirs) const;

 private:
  os::Fd file_;
};

// Copies all `length` bytes between `remote` and `local`, both in this process, of which `thread`
// is a living thread. Returns 0 or an errno.
int copy_within_process(pid_t thread, bool write, uint64_t remote, std::byte* local, size_t length);

}  // namespace hv::mr
