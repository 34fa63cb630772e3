#include "os/guarded_copy.hpp"

#include <cstring>

#if defined(__x86_64__) && __has_include(<sys/rseq.h>)
#include <sys/rseq.h>
#define HV_RESTARTABLE 1
#endif

namespace hv::os {
namespace {

// What is left of a copy. Its tail is one store, which is made once and last: a program that polls
// those bytes may change them as soon as it sees them.
struct Rest {
  std::byte* to;
  const std::byte* from;
  size_t body;
};

#ifdef HV_RESTARTABLE

// Runs one instruction if the guard's word is as expected, and then sets `done`. Labels 1 and 2
// bound the sequence, 3 is its struct rseq_cs, and the kernel aborts to 4, behind the signature.
#define HV_GUARDED(instruction)                                            \
  ".pushsection .data.rel.ro, \"aw\"\n"                                    \
  ".balign 32\n"                                                           \
  "3: .long 0, 0\n"                                                        \
  ".quad 1f, 2f - 1f, 4f\n"                                                \
  ".popsection\n"                                                          \
  "lea 3b(%%rip), %[done]\n"                                               \
  "mov %[done], %%fs:%c[field](%[area])\n"                                 \
  "1: cmp %[expected], %[word]\n"                                          \
  "jne 4f\n" instruction                                                   \
  "\n"                                                                     \
  "2: jmp 5f\n"                                                            \
  ".byte 0x0f, 0xb9, 0x3d\n" /* ud1, so that disassemblers stay in step */ \
  ".long %c[signature]\n"                                                  \
  "4: xor %k[done], %k[done]\n"                                            \
  "5:"
#define HV_GUARD_OPERANDS                                                       \
  [word] "m"(guard.word), [expected] "er"(expected), [area] "r"(__rseq_offset), \
      [field] "i"(offsetof(struct rseq, rseq_cs)), [signature] "i"(RSEQ_SIG)

template <class Word>
bool try_copy(const CopyGuard& guard, uint64_t expected, Rest& rest) {
  if (__rseq_size == 0) return false;
  uintptr_t done = 0;
  if (rest.body > 0) {
    // An interrupted `rep movsb` holds no data in registers, and leaves its progress in them.
    asm volatile(HV_GUARDED("rep movsb")
                 : [done] "=&r"(done), "+&D"(rest.to), "+&S"(rest.from), "+&c"(rest.body)
                 : HV_GUARD_OPERANDS
                 : "cc", "memory");
    if (!done) return false;
  }
  Word tail = 0;
  std::memcpy(&tail, rest.from, sizeof tail);
  asm volatile(HV_GUARDED("mov %[tail], (%[to])")
               : [done] "=&r"(done)
               : [tail] "q"(tail), [to] "r"(rest.to), HV_GUARD_OPERANDS
               : "cc", "memory");
  return done != 0;
}

#else

template <class Word>
bool try_copy(const CopyGuard&, uint64_t, Rest&) {
  return false;
}

#endif

template <class Word>
[[gnu::noinline]] bool copy_again(CopyGuard& guard, uint64_t expected, Rest rest) {
  // Under a debugger that steps, or without rseq, no sequence ever ends.
  for (int fruitless = 0; fruitless < 3;) {
    const size_t before = rest.body;
    if (try_copy<Word>(guard, expected, rest)) return true;
    fruitless = rest.body == before ? fruitless + 1 : 0;
  }
  return guard.announce(expected, [&] {
    std::memcpy(rest.to, rest.from, rest.body);
    // Release: the body lands before the tail, for a program that polls the tail.
    std::atomic_thread_fence(std::memory_order_release);
    std::memcpy(rest.to + rest.body, rest.from + rest.body, sizeof(Word));
  });
}

template <class Word>
bool copy_ending_in(CopyGuard& guard, uint64_t expected, Rest rest) {
  rest.body -= sizeof(Word);
  return try_copy<Word>(guard, expected, rest) || copy_again<Word>(guard, expected, rest);
}

}  // namespace

bool CopyGuard::copy(uint64_t expected, std::byte* to, const std::byte* from, size_t length) {
  const Rest all{to, from, length};
  if (length >= 8) [[likely]]
    return copy_ending_in<uint64_t>(*this, expected, all);
  if (length >= 4) return copy_ending_in<uint32_t>(*this, expected, all);
  if (length >= 2) return copy_ending_in<uint16_t>(*this, expected, all);
  return length == 0 || copy_ending_in<uint8_t>(*this, expected, all);
}

}  // namespace hv::os
