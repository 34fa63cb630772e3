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
#include <cstring>

#if defined(__x86_64__) && __has_include(<sys/rseq.h>)
#include <sys/rseq.h>
#define HV_RESTARTABLE 1
#endif

namespace hv::os {

// In shared memory.
struct CopyGuard {
  // Copies while the word is `expected`, and the last bytes last. False if it was called off.
  bool copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length);

  // The same at one try, and with no call. False also if it was interrupted: then use copy(). It
  // moves `to`, `from` and `length` past what it has done.
  bool try_copy(uint64_t expected, std::byte*& to, const std::byte*& from, size_t& length) {
    if (length >= 8) [[likely]]
      return try_ending_in<uint64_t>(expected, to, from, length);
    if (length >= 4) return try_ending_in<uint32_t>(expected, to, from, length);
    if (length >= 2) return try_ending_in<uint16_t>(expected, to, from, length);
    return length == 0 || try_ending_in<uint8_t>(expected, to, from, length);
  }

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

 private:
  // The tail is one store, which is made once and last: a program that polls those bytes may change
  // them as soon as it sees them.
  template <class Tail>
  bool try_ending_in(uint64_t expected, std::byte*& to, const std::byte*& from, size_t& length);
};

#ifdef HV_RESTARTABLE

// From the thread pointer to the rseq_cs field of its struct rseq; 0 if glibc has registered none.
inline const ptrdiff_t rseq_cs_offset =
    __rseq_size == 0 ? 0 : __rseq_offset + ptrdiff_t{offsetof(struct rseq, rseq_cs)};

// Runs one instruction if the guard's word is as expected, and else jumps to `otherwise`.
// Labels 1 and 2 bound the sequence, 3 is its struct rseq_cs, and the kernel aborts to 4, which is
// behind the signature. That stands in a ud1, so that disassemblers stay in step.
#define HV_GUARDED(instruction, otherwise)     \
  ".pushsection .data.rel.ro.local, \"aw?\"\n" \
  ".balign 32\n"                               \
  "3: .long 0, 0\n"                            \
  ".quad 1f, 2f - 1f, 4f\n"                    \
  ".popsection\n"                              \
  "lea 3b(%%rip), %%rax\n"                     \
  "mov %%rax, %%fs:(%[field])\n"               \
  "1: cmpq %[expected], %[word]\n"             \
  "jne 4f\n" instruction                       \
  "\n"                                         \
  "2:\n"                                       \
  ".subsection 1\n"                            \
  ".byte 0x0f, 0xb9, 0x3d\n"                   \
  ".long %c[signature]\n"                      \
  "4: jmp " otherwise                          \
  "\n"                                         \
  ".subsection 0"
#define HV_GUARD_OPERANDS                                                   \
  [word] "m"(word), [expected] "er"(expected), [field] "r"(rseq_cs_offset), \
      [signature] "i"(RSEQ_SIG)

template <class Tail>
bool CopyGuard::try_ending_in(uint64_t expected, std::byte*& to, const std::byte*& from,
                              size_t& length) {
  size_t body = length - sizeof(Tail);
  Tail tail = 0;
  if (rseq_cs_offset == 0) [[unlikely]]
    return false;
  if (body > 0) {
    // An interrupted `rep movsb` holds no data in registers, and leaves its progress in them.
    asm volatile(HV_GUARDED("rep movsb", "2b")
                 : "+&D"(to), "+&S"(from), "+&c"(body)
                 : HV_GUARD_OPERANDS
                 : "rax", "cc", "memory");
    if (body > 0) goto interrupted;
  }
  std::memcpy(&tail, from, sizeof tail);
  asm volatile goto(HV_GUARDED("mov %[tail], (%[to])", "%l[interrupted]")
                    :
                    : [tail] "q"(tail), [to] "r"(to), HV_GUARD_OPERANDS
                    : "rax", "cc", "memory"
                    : interrupted);
  return true;
interrupted:
  length = body + sizeof(Tail);
  return false;
}

#undef HV_GUARDED
#undef HV_GUARD_OPERANDS

#else

template <class Tail>
bool CopyGuard::try_ending_in(uint64_t, std::byte*&, const std::byte*&, size_t&) {
  return false;
}

#endif

}  // namespace hv::os
