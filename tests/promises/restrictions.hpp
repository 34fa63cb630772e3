// What a program may give up while it runs. None can be undone, and each test has a process to
// itself.
#pragma once

#include <grp.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <span>

#include "support/failure.hpp"

namespace hv::test {

// This and the other filters hold in all threads of this process.
inline void filter_system_calls(std::span<sock_filter> program) {
  const sock_fprog filter{static_cast<uint16_t>(program.size()), program.data()};
  require(
      prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
          syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter) == 0,
      "seccomp");
}

inline void answer_system_call(uint32_t number, uint32_t action) {
  std::array<sock_filter, 4> program{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                      {BPF_JMP | BPF_JEQ, 1, 0, number},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ALLOW},
                                      {BPF_RET, 0, 0, action}}};
  filter_system_calls(program);
}

inline void refuse_system_call(uint32_t number, uint32_t error) {
  answer_system_call(number, SECCOMP_RET_ERRNO | error);
}

inline void kill_at_system_call(uint32_t number) {
  answer_system_call(number, SECCOMP_RET_KILL_PROCESS);
}

// Only if its first argument lies in a block of `size` bytes, a power of two that divides `start`.
inline void kill_at_system_call(uint32_t number, uint64_t start, uint32_t size) {
  static_assert(std::endian::native == std::endian::little);
  constexpr uint32_t kFirst = offsetof(seccomp_data, args);
  std::array<sock_filter, 9> program{{{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                                      {BPF_JMP | BPF_JEQ, 0, 6, number},
                                      {BPF_LD | BPF_W | BPF_ABS, 0, 0, kFirst + 4},
                                      {BPF_JMP | BPF_JEQ, 0, 4, static_cast<uint32_t>(start >> 32)},
                                      {BPF_LD | BPF_W | BPF_ABS, 0, 0, kFirst},
                                      {BPF_ALU | BPF_AND, 0, 0, ~(size - 1)},
                                      {BPF_JMP | BPF_JEQ, 0, 1, static_cast<uint32_t>(start)},
                                      {BPF_RET, 0, 0, SECCOMP_RET_KILL_PROCESS},
                                      {BPF_RET, 0, 0, SECCOMP_RET_ALLOW}}};
  filter_system_calls(program);
}

inline void refuse_process_vm() {
  refuse_system_call(SYS_process_vm_readv, EPERM);
  refuse_system_call(SYS_process_vm_writev, EPERM);
}

// Leaves the process undumpable, as any change of user does.
inline void become_nobody() {
  constexpr uid_t kNobody = 65534;
  require_zero(setgroups(0, nullptr), "setgroups");
  require_zero(setgid(kNobody), "setgid");
  require_zero(setuid(kNobody), "setuid");
  prctl(PR_SET_PDEATHSIG, SIGKILL);  // The change has cleared it.
}

// In this thread, and in those that it starts later.
inline void drop_capabilities() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3> none{};
  require(syscall(SYS_capset, &header, none.data()) == 0, "capset");
}

}  // namespace hv::test
