// Copies by process_vm_writev and process_vm_readv, which give EFAULT where a plain copy would
// crash.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <span>

#include "os/robust_mutex.hpp"

namespace hv::mr {

// The local iovecs of one process_vm_writev or process_vm_readv, for up to `kPieces` pieces. The
// last bytes of each piece land last. It lives on the caller's stack.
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

// Makes one system call, and returns how many bytes it has moved, or minus an errno. A call moves
// under 2 GiB, and stops at the first missing page. With `alive` the result is ESRCH once nobody
// holds that mutex, however long the caller was stopped: `process` may be another process's id by
// then.
ssize_t system_copy(pid_t process, bool write, std::span<const iovec> ours,
                    std::span<const iovec> theirs, const os::RobustMutex* alive = nullptr);

// Copies all `length` bytes between `remote` in `process` and `local` in ours. Returns 0 or an
// errno.
int system_copy(pid_t process, bool write, uint64_t remote, std::byte* local, size_t length);

}  // namespace hv::mr
