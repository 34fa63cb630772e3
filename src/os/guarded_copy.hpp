// A copy that another process can call off while this one is stopped, so that it need not wait.
//
// That process changes the guard's word, and then finds this one stopped and not `unguarded`. No
// further byte is written after that: the copy is a restartable sequence (rseq(2)), which the
// kernel begins anew whenever the thread has been off its processor, and it begins by reading the
// word.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace hv::os {

// In shared memory.
struct CopyGuard {
  // Copies while the word is `expected`, and the last bytes last. False if it was called off.
  bool copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length);

  // Runs `write`, which cannot be called off once it has begun, if the word is `expected`.
  template <class Write>
  bool announce(uint64_t expected, Write write) {
    // These pair with the other process's change of the word, and its load of `unguarded`.
    unguarded.fetch_add(1, std::memory_order_seq_cst);
    const bool allowed = word.load(std::memory_order_seq_cst) == expected;
    if (allowed) write();
    unguarded.fetch_sub(1, std::memory_order_release);
    return allowed;
  }

  std::atomic<uint64_t> word;
  std::atomic<uint32_t> unguarded;
};

}  // namespace hv::os
