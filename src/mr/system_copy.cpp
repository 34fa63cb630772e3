#include "mr/system_copy.hpp"

#include <sys/syscall.h>

#include <cerrno>
#include <optional>

#include "mr/copy.hpp"
#include "os/rseq.hpp"

namespace hv::mr {
namespace {

// Tests the mutex and enters the kernel in one restartable sequence. rseq(2) forbids system calls
// inside a sequence, but this call is its last instruction, and so leaves it. The result is empty
// if the sequence was aborted, or the mutex is free.
std::optional<ssize_t> call_while_held(const os::RobustMutex& alive, long call, long process,
                                       std::span<const iovec> ours, std::span<const iovec> theirs) {
  if (os::rseq_cs_offset == 0) return std::nullopt;
  const iovec* our_iovecs = ours.data();
  const iovec* their_iovecs = theirs.data();
  const size_t our_count = ours.size();
  const size_t their_count = theirs.size();
#ifdef __x86_64__
  long result = call;
  asm volatile goto(
      "mov %[their_iovecs], %%r10\nmov %[their_count], %%r8\nxor %%r9d, %%r9d\n"  //
      HV_RSEQ_BEGIN("rcx", "4f") "testl %[holder], %[word]\njz 4f\nsyscall" HV_RSEQ_END("%l[no]")
      : "+a"(result)
      : "D"(process), "S"(our_iovecs), "d"(our_count), [their_iovecs] "rm"(their_iovecs),
        [their_count] "rm"(their_count), [word] "m"(alive.word()), [holder] "i"(FUTEX_TID_MASK),
        HV_RSEQ_OPERANDS
      : "rcx", "r8", "r9", "r10", "r11", "cc", "memory"
      : no);
  return result;
#elif defined(__aarch64__)
  const auto* word = &alive.word();
  long result = 0;
  asm volatile goto(
      "mov x0, %[process]\nmov x1, %[our_iovecs]\nmov x2, %[our_count]\n"
      "mov x3, %[their_iovecs]\nmov x4, %[their_count]\nmov x5, xzr\nmov x8, %[call]\n"  //
      HV_RSEQ_BEGIN("4f") "ldr w9, [%[word]]\ntst w9, %[holder]\nb.eq 4f\nsvc 0"         //
      HV_RSEQ_END("%l[no]") "mov %[result], x0"
      : [result] "=r"(result)
      : [process] "r"(process), [our_iovecs] "r"(our_iovecs), [our_count] "r"(our_count),
        [their_iovecs] "r"(their_iovecs), [their_count] "r"(their_count), [call] "r"(call),
        [word] "r"(word), [holder] "i"(FUTEX_TID_MASK), HV_RSEQ_OPERANDS
      : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "x9", "x10", "cc", "memory"
      : no);
  return result;
#endif
no:
  return std::nullopt;
}

}  // namespace

ssize_t system_copy(pid_t process, bool write, std::span<const iovec> ours,
                    std::span<const iovec> theirs, const os::RobustMutex* alive) {
  follow_earlier_copies();
  const long call = write ? SYS_process_vm_writev : SYS_process_vm_readv;
  for (int aborts = 0; alive && aborts < os::kMostAborts; ++aborts) {
    if (const auto moved = call_while_held(*alive, call, process, ours, theirs)) return *moved;
  }
  if (alive && !alive->held()) return -ESRCH;
  const ssize_t moved = (write ? process_vm_writev : process_vm_readv)(
      process, ours.data(), ours.size(), theirs.data(), theirs.size(), 0);
  return moved < 0 ? -errno : moved;
}

int system_copy(pid_t process, bool write, uint64_t remote, std::byte* local, size_t length) {
  while (length > 0) {
    LocalIovecs<1> ours;
    ours.add(local, length);
    const iovec theirs{reinterpret_cast<void*>(remote), length};
    const ssize_t moved = system_copy(process, write, ours.all(), {&theirs, 1});
    if (moved <= 0) return moved < 0 ? static_cast<int>(-moved) : EFAULT;
    remote += moved;
    local += moved;
    length -= moved;
  }
  return 0;
}

}  // namespace hv::mr
