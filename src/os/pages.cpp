#include "os/pages.hpp"

#include <linux/futex.h>

#include <cerrno>

namespace hv::os {
namespace {

// The futex calls access a word as the program would, and give EFAULT in place of a signal. One
// compares the word and requeues nobody. The other atomically ORs it with 0; it wakes a waiter if
// the word has one unlikely value, and futex(2) allows such a spurious wake-up.
bool touch(uintptr_t word, bool write) {
  constexpr int kOrWithZero = FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0x7a5);
  uint32_t unwatched = 0;
  const long result =
      write ? syscall(SYS_futex, &unwatched, FUTEX_WAKE_OP_PRIVATE, 0, 0L, word, kOrWithZero)
            : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0L, &unwatched, 0);
  return result >= 0 || errno != EFAULT;
}

}  // namespace

bool fault_in(Range bytes, bool write) {
  const Range pages = bytes.pages();
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (bytes.empty() || raw::advise(pages, advice) == 0) return true;
  // A kernel before Linux 5.14 refuses that advice even for an empty range.
  if (raw::advise({}, advice) == 0 || !is_mapped(pages)) return false;
  for (uintptr_t at = bytes.begin & ~uintptr_t{3}; at < bytes.end; at = page_ceiling(at + 1)) {
    if (!touch(at, write)) return false;
  }
  return true;
}

}  // namespace hv::os
