#include "mr/system_copy.hpp"

#include <sys/uio.h>

#include <array>
#include <cerrno>

#include "mr/copy.hpp"

namespace hv::mr {

int system_copy(pid_t process, bool write, uint64_t remote, std::byte* local, size_t length) {
  follow_earlier_copies();
  // One call moves under 2 GiB, and stops at the first page that is missing.
  while (length > 0) {
    // The kernel's copy has no order within one piece, so the last bytes are a piece of their own.
    const size_t tail = length > 8 ? 8 : 0;
    const std::array<iovec, 2> ours{{{local, length - tail}, {local + length - tail, tail}}};
    const iovec theirs{reinterpret_cast<void*>(remote), length};
    const ssize_t done = (write ? process_vm_writev : process_vm_readv)(
        process, ours.data(), tail ? 2 : 1, &theirs, 1, 0);
    if (done <= 0) return done < 0 ? errno : EFAULT;
    remote += done;
    local += done;
    length -= done;
  }
  return 0;
}

}  // namespace hv::mr
