#include "os/guarded_copy.hpp"

#include <algorithm>
#include <bit>

namespace hv::os {

bool CopyGuard::copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length) {
  // Under a debugger that steps, or without rseq, no sequence ever ends.
  for (int fruitless = 0; fruitless < 3;) {
    const size_t before = length;
    if (try_copy(expected, to, from, length)) [[likely]]
      return true;
    fruitless = length == before ? fruitless + 1 : 0;
  }
  return announce(expected, [&] {
    const size_t body = length - std::min<size_t>(std::bit_floor(length), 8);
    std::memcpy(to, from, body);
    // Release: the body lands before the tail, for a program that polls the tail.
    std::atomic_thread_fence(std::memory_order_release);
    if (length - body == 8) {
      std::memcpy(to + body, from + body, 8);  // As one store.
    } else {
      std::copy_n(from + body, length - body, to + body);
    }
  });
}

}  // namespace hv::os
