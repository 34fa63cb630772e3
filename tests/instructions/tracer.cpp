#include "tracer.hpp"

#include <sys/ptrace.h>
#include <sys/user.h>
#include <sys/wait.h>

#include <stdexcept>

#include "bench/tools.hpp"

// The linker's bounds of this program's code. A forked child has the same.
extern "C" const char __executable_start, etext;

namespace hv::test {
namespace {

using bench::require;

// PTRACE_GET_RSEQ_CONFIGURATION and its result, which older headers lack.
constexpr int kGetRseq = 0x420f;
struct RseqConfiguration {
  uint64_t area;
  uint32_t size, signature, flags, padding;
};
constexpr uint64_t kRseqCsOffset = 8;  // Of rseq_cs in struct rseq.

// Waits for a SIGTRAP, and passes other signals on. A child that has ended is left unreaped, so
// that its owner can still use its id.
pid_t await_trap(idtype_t which, pid_t child, __ptrace_request resume) {
  for (;;) {
    siginfo_t info{};
    require(waitid(which, child, &info, WSTOPPED | WEXITED | WNOWAIT) == 0, "waitid");
    if (info.si_code != CLD_TRAPPED) throw std::runtime_error("a traced process has ended");
    if (info.si_status == SIGTRAP) return info.si_pid;
    require(ptrace(resume, info.si_pid, nullptr, intptr_t{info.si_status}) == 0, "ptrace");
  }
}

// The address of the thread's rseq_cs word, or 0 if it has none.
uint64_t rseq_cs_of(pid_t child) {
  RseqConfiguration rseq{};
  ptrace(static_cast<__ptrace_request>(kGetRseq), child, sizeof rseq, &rseq);
  return rseq.area == 0 ? 0 : rseq.area + kRseqCsOffset;
}

bool is_in_this_program(uintptr_t address) {
  return address >= reinterpret_cast<uintptr_t>(&__executable_start) &&
         address < reinterpret_cast<uintptr_t>(&etext);
}

}  // namespace

bool let_parent_trace() { return ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0; }

bool may_trace() try {
  bench::Child([] { require(let_parent_trace(), "PTRACE_TRACEME"); }).await_success();
  return true;
} catch (const std::runtime_error&) {
  return false;
}

void begin_trace() { asm volatile("int3" ::: "memory"); }

// The parent knows the end by this function's address.
[[gnu::noinline]] void end_trace() { asm volatile("" ::: "memory"); }

void trace_next(const std::function<void(Trace)>& at_end) {
  const pid_t child = await_trap(P_ALL, 0, PTRACE_CONT);
  const uint64_t rseq_cs = rseq_cs_of(child);
  Trace trace;
  for (uintptr_t previous = 0;;) {
    user_regs_struct registers{};
    require(ptrace(PTRACE_GETREGS, child, nullptr, &registers) == 0, "PTRACE_GETREGS");
    const uintptr_t next = registers.rip;
    if (next == reinterpret_cast<uintptr_t>(&end_trace)) break;
    if (static_cast<int64_t>(registers.orig_rax) >= 0) ++trace.system_calls;
    // An instruction with a rep prefix traps at each repetition, and counts once.
    if (next != previous && !is_in_this_program(next)) trace.addresses.push_back(next);
    previous = next;
    // The kernel would abort an rseq critical section at every step, and the trace would show a
    // fallback that an untraced thread does not take. With rseq_cs empty it sees no section.
    require(rseq_cs == 0 || ptrace(PTRACE_POKEDATA, child, rseq_cs, nullptr) == 0, "ptrace");
    require(ptrace(PTRACE_SINGLESTEP, child, nullptr, nullptr) == 0, "PTRACE_SINGLESTEP");
    await_trap(P_PID, child, PTRACE_SINGLESTEP);
  }
  at_end(std::move(trace));
  require(ptrace(PTRACE_CONT, child, nullptr, nullptr) == 0, "PTRACE_CONT");
}

}  // namespace hv::test
