// Copies and atomics on bytes that this process can address, as an adapter would make them.
#pragma once

#include <infiniband/verbs.h>

#include <atomic>
#include <cstddef>
#include <cstring>

namespace hv::mr {

// Orders the next copy after those of earlier requests. The fence pairs with the fences of the
// program that owns the memory, and on x86 it is no instruction.
inline void follow_earlier_copies() { std::atomic_thread_fence(std::memory_order_acq_rel); }

// Copies so that the last bytes land last, since programs poll them.
inline void copy_in_order(std::byte* to, const std::byte* from, size_t length) {
  follow_earlier_copies();
  if (length == 8 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    uint64_t word = 0;
    std::memcpy(&word, from, sizeof word);
    // Release: for the reason that `store` gives below.
    return __atomic_store_n(reinterpret_cast<uint64_t*>(to), word, __ATOMIC_RELEASE);
  }
  const size_t body = length > 8 ? length - 8 : 0;
  if (body > 0) std::memmove(to, from, body);
  // Release: a program that sees these last bytes also sees the earlier ones. Pairs with whatever
  // fence the polling program has.
  const auto store = [&]<class Word>(size_t at, Word word) {
    std::memcpy(&word, from + at, sizeof word);
    __atomic_store_n(reinterpret_cast<Word*>(to + at), word, __ATOMIC_RELEASE);
    return sizeof word;
  };
  if (length >= 8 && reinterpret_cast<uintptr_t>(to + body) % 8 == 0) [[likely]] {
    store(body, uint64_t{});
    return;
  }
  for (size_t at = body; at < length;) {
    const auto fits = [&](size_t width) {
      return length - at >= width && reinterpret_cast<uintptr_t>(to + at) % width == 0;
    };
    at += fits(8)   ? store(at, uint64_t{})
          : fits(4) ? store(at, uint32_t{})
          : fits(2) ? store(at, uint16_t{})
                    : store(at, uint8_t{});
  }
}

// For up to 32 bytes, where a call of memcpy would cost more than the copy.
inline void copy_short(std::byte* to, const std::byte* from, size_t length) {
  const auto both_ends = [&](size_t width) {
    std::memcpy(to, from, width);
    std::memcpy(to + length - width, from + length - width, width);
  };
  if (length >= 8) [[likely]]
    return length > 16 ? both_ends(16) : both_ends(8);
  if (length >= 4) return both_ends(4);
  if (length >= 2) return both_ends(2);
  if (length == 1) *to = *from;
}

// A fetch-and-add, a compare-and-swap or an atomic write.
struct Atomic {
  // Applies the operation with one atomic instruction, which excludes every other process and
  // processor. Returns the old value.
  uint64_t apply(std::byte* aligned) const {
    const std::atomic_ref word(*reinterpret_cast<uint64_t*>(aligned));
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) return word.fetch_add(compare_add);
    if (opcode != IBV_WR_ATOMIC_CMP_AND_SWP) return word.exchange(swap);
    uint64_t before = compare_add;
    word.compare_exchange_strong(before, swap);
    return before;
  }

  ibv_wr_opcode opcode;
  uint64_t compare_add;
  uint64_t swap;  // Also an atomic write's value.
};

}  // namespace hv::mr
