// The assembly that every restartable sequence (rseq(2)) needs. The kernel aborts such a sequence
// if its thread has been off the processor, so a test and the one instruction behind it cannot have
// a stop between them.
#pragma once

#include <sys/rseq.h>

#include <cstddef>

// Label 3 is the struct rseq_cs of a sequence that runs from label 1 to label 2, and is aborted to
// `abort`.
#define HV_RSEQ_DESCRIPTOR(abort)              \
  ".pushsection .data.rel.ro.local, \"aw?\"\n" \
  ".balign 32\n"                               \
  "3: .long 0, 0\n"                            \
  ".quad 1f, 2f - 1f, " abort "\n.popsection\n"

#define HV_RSEQ_OPERANDS [rseq_cs] "r"(::hv::os::rseq_cs_offset), [signature] "i"(RSEQ_SIG)

#ifdef __x86_64__

// Directly before the sequence. It changes the register `scratch`.
#define HV_RSEQ_BEGIN(scratch, abort) \
  HV_RSEQ_DESCRIPTOR(abort)           \
  "lea 3b(%%rip), %%" scratch "\nmov %%" scratch ", %%fs:(%[rseq_cs])\n1: "

// Directly before the target of an abort. It stands in a ud1, so that disassemblers stay in step.
#define HV_RSEQ_SIGNATURE ".byte 0x0f, 0xb9, 0x3d\n.long %c[signature]\n"

// Ends a sequence that is aborted to label 4, which this puts out of line and leads on to `label`.
#define HV_RSEQ_END(label) \
  "\n2:\n.subsection 1\n" HV_RSEQ_SIGNATURE "4: jmp " label "\n.subsection 0"

#elif defined(__aarch64__)

// Directly before the sequence. It changes x9 and x10.
#define HV_RSEQ_BEGIN(abort) \
  HV_RSEQ_DESCRIPTOR(abort)  \
  "adrp x9, 3b\nadd x9, x9, :lo12:3b\nmrs x10, tpidr_el0\nstr x9, [x10, %[rseq_cs]]\n1: "

// Ends a sequence that is aborted to label 4, which leads on to `label`. Label 4 stays in line,
// since a conditional branch reaches only 1 MiB.
#define HV_RSEQ_END(label) "\n2: b 5f\n.long %c[signature]\n4: b " label "\n5:"

#endif

namespace hv::os {

// Under a debugger that steps, no sequence ever ends. After this many aborts a caller stops
// using the sequence.
constexpr int kMostAborts = 3;

// From the thread pointer to the rseq_cs field of its struct rseq; 0 if glibc has registered none.
inline const ptrdiff_t rseq_cs_offset =
    __rseq_size == 0 ? 0 : __rseq_offset + ptrdiff_t{offsetof(struct rseq, rseq_cs)};

// False under valgrind, and with GLIBC_TUNABLES=glibc.pthread.rseq=0.
inline bool has_rseq() { return rseq_cs_offset != 0; }

}  // namespace hv::os
