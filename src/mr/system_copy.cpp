#include "mr/system_copy.hpp"

#include <sys/syscall.h>

#include <atomic>
#include <cerrno>

#include "mr/copy.hpp"
#include "os/process.hpp"
#include "os/rseq.hpp"

namespace hv::mr {
namespace {

// Tests the mutex and enters the kernel in one restartable sequence. rseq(2) forbids system calls
// inside a sequence, but this call is its last instruction, and so leaves it. The result is empty
// if the sequence was aborted, or the mutex is free.
std::optional<ssize_t> call_while_held(const os::RobustMutex& alive, long call, long process,
                                       std::span<const iovec> ours, std::span<const iovec> theirs) {
  if (!os::has_rseq()) return std::nullopt;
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

std::optional<ssize_t> copy_by_id(pid_t peer, const os::RobustMutex& alive, bool write,
                                  std::span<const iovec> ours, std::span<const iovec> theirs) {
  follow_earlier_copies();
  const long call = write ? SYS_process_vm_writev : SYS_process_vm_readv;
  for (int aborts = 0; aborts < os::kMostAborts; ++aborts) {
    if (const auto moved = call_while_held(alive, call, peer, ours, theirs)) return moved;
  }
  if (!alive.held()) return -ESRCH;
  // An empty call reaches no process. A sandbox that refuses it is not to be evaded by the file.
  if (syscall(call, peer, nullptr, 0L, nullptr, 0L, 0L) < 0) return -errno;
  return std::nullopt;
}

MemoryFile::MemoryFile(pid_t peer, const os::RobustMutex& alive) : file_(os::open_memory(peer)) {
  // A peer that lives after the open had its id during it. The fence keeps the two in that order.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (!alive.held()) file_ = {};
}

ssize_t MemoryFile::copy(bool write, std::span<const iovec> ours, uint64_t theirs) const {
  if (file_.lost()) return -EBADF;  // The number may be one of the program's files by now.
  follow_earlier_copies();
  // libc's preadv and pwritev are cancellation points.
  const long moved =
      syscall(write ? SYS_pwritev : SYS_preadv, file_.get(), ours.data(), ours.size(), theirs, 0L);
  // The file gives no bytes once its address space has ended, and EIO for a missing page.
  return moved > 0 ? moved : moved == 0 ? -ESRCH : errno == EIO ? -EFAULT : -errno;
}

int copy_within_process(pid_t thread, bool write, uint64_t remote, std::byte* local,
                        size_t length) {
  while (length > 0) {
    LocalIovecs<1> ours;
    ours.add(local, length);
    const iovec theirs{reinterpret_cast<void*>(remote), length};
    follow_earlier_copies();
    const ssize_t moved = (write ? process_vm_writev : process_vm_readv)(
        thread, ours.all().data(), ours.all().size(), &theirs, 1, 0);
    if (moved <= 0) return moved < 0 ? errno : EFAULT;
    remote += moved;
    local += moved;
    length -= moved;
  }
  return 0;
}

}  // namespace hv::mr
