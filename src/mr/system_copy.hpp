// Copies by process_vm_writev and process_vm_readv, which give EFAULT where a plain copy would
// crash.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

namespace hv::mr {

// Between `remote` in the process and `local` in ours. The last bytes land last. Returns an errno.
int system_copy(pid_t process, bool write, uint64_t remote, std::byte* local, size_t length);

}  // namespace hv::mr
