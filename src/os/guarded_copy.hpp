// A copy that another process can call off while the copying process is stopped, so that the other
// need not wait for it.
//
// The other process changes the guard's word, and then checks that the copier is stopped and not
// `unguarded`. No further byte is written after that: the copy is a restartable sequence
// (os/rseq.hpp), which begins by reading the word.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>

#include "os/atomic.hpp"
#include "os/rseq.hpp"

namespace hv::os {

// Tells the other process, in shared memory, which copy has landed. A program may change bytes as
// soon as it sees them, so no copy may be made twice.
//
// No instruction makes both a copy's last store and the record of it. For the few instructions
// around them the receipt is in doubt, and the stopped thread's program counter decides.
struct CopyReceipt {
  static constexpr uint64_t kInDoubt = 1;

  // Release: the copy's bytes. Pairs with the acquire in read().
  void sign(uint64_t number) { state.store(2 * number, std::memory_order_release); }
  // For the process that has called the copies off: the number of the last copy that landed, or 0
  // if a later copy was given up. Nothing if that cannot be told yet.
  [[nodiscard]] std::optional<uint64_t> read(pid_t stopped) const;

  std::atomic<uint64_t> state;  // Twice a copy's number, plus kInDoubt.
  // While the receipt is in doubt, a thread whose program counter is from `begin` on has not made
  // the last store, and a thread at `end` has.
  Relaxed<uint64_t> begin;
  Relaxed<uint64_t> end;
};

// The word that calls copies off, in memory that both processes share.
struct CopyGuard {
  // Copies for as long as the word is `expected`, with the last bytes last. False if the copy was
  // called off.
  bool copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length);
  // The same, for a copy that the other process must not repeat. `number` is not 0.
  bool copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length,
            CopyReceipt& receipt, uint64_t number);

  // As copy(), at one try and with no call. False also if it was interrupted.
  bool try_copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length) {
    return try_copy(expected, to, from, length,
                    [&](std::byte* at, auto tail) { return store(expected, at, tail); });
  }

  // Runs `write`, which cannot be called off once it has begun, if the word is `expected`.
  template <class Write>
  bool announce(uint64_t expected, Write write) {
    // Seq_cst: either we see the other process's change of the word, or it sees us in `unguarded`.
    unguarded.fetch_add(1, std::memory_order_seq_cst);
    const bool allowed = word.load(std::memory_order_seq_cst) == expected;
    if (allowed) write();
    unguarded.fetch_sub(1, std::memory_order_release);
    return allowed;
  }

  std::atomic<uint64_t> word;
  std::atomic<uint32_t> unguarded;

 private:
  template <class Store, class Landed>
  bool keep_trying(uint64_t expected, std::byte* to, const std::byte* from, size_t length,
                   Store store, Landed landed);

  // Advances `to`, `from` and `length` past what it has copied. `store(at, tail)` makes the last
  // store, exactly once, since a program that polls those bytes may change them as soon as it sees
  // them.
  template <class Store>
  bool try_copy(uint64_t expected, std::byte*& to, const std::byte*& from, size_t& length,
                Store store) {
    const auto ending_in = [&](auto tail) {
      if (length > sizeof tail && !move_body(expected, to, from, length, sizeof tail)) return false;
      std::memcpy(&tail, from, sizeof tail);
      return store(to, tail);
    };
    if (length >= 8) [[likely]]
      return ending_in(uint64_t{});
    if (length >= 4) return ending_in(uint32_t{});
    if (length >= 2) return ending_in(uint16_t{});
    return length == 0 || ending_in(uint8_t{});
  }

  // These three are the restartable sequences. False if the sequence was aborted, or the word has
  // changed.
  bool move_body(uint64_t expected, std::byte*& to, const std::byte*& from, size_t& length,
                 size_t tail);
  template <class Tail>
  bool store(uint64_t expected, std::byte* at, Tail tail);
  template <class Tail>
  bool store(uint64_t expected, std::byte* at, Tail tail, CopyReceipt& receipt, uint64_t number);
};

#ifdef __x86_64__

#define HV_GUARD(abort) HV_RSEQ_BEGIN("rax", abort) "cmpq %[expected], %[word]\njne " abort "\n"
#define HV_GUARD_OPERANDS [word] "m"(word), [expected] "er"(expected), HV_RSEQ_OPERANDS

inline bool CopyGuard::move_body(uint64_t expected, std::byte*& to, const std::byte*& from,
                                 size_t& length, size_t tail) {
  if (!has_rseq()) [[unlikely]]
    return false;
  size_t body = length - tail;
  if (body >= 16 && body <= 512) {
    // A short copy is a loop, which ends before `rep movsb` would have started. After an abort it
    // begins again.
    asm volatile goto(HV_GUARD("4f")
                      "xor %%eax, %%eax\n"
                      "5: movups (%[from],%%rax), %%xmm0\nmovups %%xmm0, (%[to],%%rax)\n"
                      "add $16, %%rax\ncmp %[last], %%rax\njb 5b\n"
                      "movups (%[from],%[last]), %%xmm0\nmovups %%xmm0, (%[to],%[last])" HV_RSEQ_END("%l[no]")
                      :
                      : [to] "r"(to), [from] "r"(from), [last] "r"(body - 16), HV_GUARD_OPERANDS
                      : "rax", "xmm0", "cc", "memory"
                      : no);
    to += body, from += body, length = tail;
    return true;
  no:
    return false;
  }
  // An interrupted `rep movsb` holds no data in registers, and leaves its progress in them.
  asm volatile(HV_GUARD("4f") "rep movsb" HV_RSEQ_END("2b")
               : "+&D"(to), "+&S"(from), "+&c"(body)
               : HV_GUARD_OPERANDS
               : "rax", "cc", "memory");
  length = body + tail;
  return body == 0;
}

template <class Tail>
bool CopyGuard::store(uint64_t expected, std::byte* at, Tail tail) {
  if (!has_rseq()) [[unlikely]]
    return false;
  asm volatile goto(HV_GUARD("4f") "mov %[tail], (%[at])" HV_RSEQ_END("%l[no]")
                    :
                    : [tail] "q"(tail), [at] "r"(at), HV_GUARD_OPERANDS
                    : "rax", "cc", "memory"
                    : no);
  return true;
no:
  return false;
}

template <class Tail>
bool CopyGuard::store(uint64_t expected, std::byte* at, Tail tail, CopyReceipt& receipt,
                      uint64_t number) {
  if (!has_rseq()) [[unlikely]]
    return false;
  // An abort goes back to label 4, so all that is in doubt and has not stored lies before label 2.
  asm volatile goto(
      "lea 4f(%%rip), %%rax\nmov %%rax, %c[begin](%[receipt])\n"
      "lea 2f(%%rip), %%rax\nmov %%rax, %c[end](%[receipt])\n"
      "jmp 5f\n" HV_RSEQ_SIGNATURE
      "4: movq $0, (%[receipt])\njmp %l[no]\n"
      "5: lea %c[in_doubt](%[landed]), %%rax\nmov %%rax, (%[receipt])\n"  //
      HV_GUARD("4b")
      "mov %[tail], (%[at])\n"
      "2: mov %[landed], (%[receipt])"
      :
      : [tail] "q"(tail), [at] "r"(at), [receipt] "r"(&receipt), [landed] "r"(2 * number),
        [in_doubt] "i"(CopyReceipt::kInDoubt), [begin] "i"(offsetof(CopyReceipt, begin)),
        [end] "i"(offsetof(CopyReceipt, end)), HV_GUARD_OPERANDS
      : "rax", "cc", "memory"
      : no);
  return true;
no:
  return false;
}

#undef HV_GUARD
#undef HV_GUARD_OPERANDS

#else

inline bool CopyGuard::move_body(uint64_t, std::byte*&, const std::byte*&, size_t&, size_t) {
  return false;
}
template <class Tail>
bool CopyGuard::store(uint64_t, std::byte*, Tail) {
  return false;
}
template <class Tail>
bool CopyGuard::store(uint64_t, std::byte*, Tail, CopyReceipt&, uint64_t) {
  return false;
}

#endif

}  // namespace hv::os
