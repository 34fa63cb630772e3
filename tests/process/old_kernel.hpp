// Makes this process, and those that it starts, find the system calls of an older Linux.
#pragma once

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/uio.h>

#include "promises/restrictions.hpp"

namespace hv::test {

// Only if the low half of that argument passes a BPF test, such as BPF_JEQ, against `value`.
inline void refuse_system_call_if(uint32_t number, uint32_t argument, uint16_t test, uint32_t value,
                                  uint32_t error) {
  const uint32_t offset = offsetof(seccomp_data, args) + 8 * argument;
  std::array<sock_filter, 6> program{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                      {BPF_JMP | BPF_JEQ, 0, 3, number},
                                      {BPF_LD | BPF_W | BPF_ABS, 0, 0, offset},
                                      {static_cast<uint16_t>(BPF_JMP | test), 0, 1, value},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ERRNO | error},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ALLOW}}};
  filter_system_calls(program);
}

// Linux 5.4 or 5.10.
inline void imitate_linux_5(int minor) {
  const uint32_t last_call = minor < 10 ? SYS_clone3 : SYS_process_madvise;
  std::array<sock_filter, 4> newer{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                    {BPF_JMP | BPF_JGT, 0, 1, last_call},
                                    {BPF_RET, 0, 0, SECCOMP_RET_ERRNO | ENOSYS},
                                    {BPF_RET, 0, 0, SECCOMP_RET_ALLOW}}};
  filter_system_calls(newer);
  constexpr uint32_t kProcmapQuery = _IOC(_IOC_READ | _IOC_WRITE, 'f', 17, 104);
  refuse_system_call_if(SYS_ioctl, 1, BPF_JEQ, kProcmapQuery, ENOTTY);
  refuse_system_call_if(SYS_madvise, 2, BPF_JGT, MADV_PAGEOUT, EINVAL);
  refuse_system_call_if(SYS_pidfd_open, 1, BPF_JSET, minor < 10 ? ~0U : ~uint32_t{O_NONBLOCK},
                        EINVAL);
  if (minor >= 10) return;
  // The library uses this flag only on eventfds, which took it in 5.8.
  refuse_system_call_if(SYS_preadv2, 5, BPF_JSET, RWF_NOWAIT, EOPNOTSUPP);
  refuse_system_call_if(SYS_membarrier, 0, BPF_JGT, 1 << 6, EINVAL);
  refuse_system_call_if(SYS_mremap, 3, BPF_JSET, MREMAP_DONTUNMAP, EINVAL);
}

}  // namespace hv::test
