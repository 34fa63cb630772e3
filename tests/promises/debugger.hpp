// Stops a peer at a chosen instruction or system call, without stepping.
#pragma once

#include <elf.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include "support/peer.hpp"

namespace hv::test {

// Traces the main thread of a peer, and leaves its other threads alone.
class Debugger {
 public:
#ifdef __x86_64__
  // Values of DR7, for DR0.
  enum Trap : uint32_t { kNone = 0, kBeforeInstruction = 0x1, kAfterStore = 0x10001 };
  static constexpr uint64_t kSystemCallBytes = 2;
#else
  // Values of DBGBCR: enabled, at EL0, on all four bytes.
  enum Trap : uint32_t { kNone = 0, kBeforeInstruction = 0x1e5 };
  static constexpr uint64_t kSystemCallBytes = 4;
#endif

  explicit Debugger(pid_t pid) : pid_(pid) {
    require(ptrace(PTRACE_SEIZE, pid, 0, PTRACE_O_TRACESYSGOOD) == 0 &&
                ptrace(PTRACE_INTERRUPT, pid, 0, 0) == 0,
            "PTRACE_SEIZE");
    await_stop();
  }
  ~Debugger() { detach(); }
  Debugger(const Debugger&) = delete;
  Debugger& operator=(const Debugger&) = delete;

  // The thread is stopped for these four.
  bool set(Trap trap, uint64_t address) const {
#ifdef __x86_64__
    const auto poke = [&](size_t index, uintptr_t value) {
      return ptrace(PTRACE_POKEUSER, pid_, offsetof(user, u_debugreg) + 8 * index, value) == 0;
    };
    return poke(0, address) && poke(7, trap);
#else
    // The start of the kernel's struct user_hwdebug_state.
    struct {
      uint64_t info, address, control;
    } state{0, address, trap};
    iovec bytes{&state, sizeof state};
    return ptrace(PTRACE_SETREGSET, pid_, NT_ARM_HW_BREAK, &bytes) == 0;
#endif
  }
  void run(__ptrace_request how = PTRACE_CONT) const {
    require(ptrace(how, pid_, 0, 0) == 0, "ptrace");
  }
  // Runs the thread to the entry of its next system call for which `wanted(entry)` holds.
  __ptrace_syscall_info run_to(auto wanted) const {
    for (int stops = 0;; ++stops) {
      require(stops < 10'000, "awaiting a system call");
      run(PTRACE_SYSCALL);
      await_stop();
      __ptrace_syscall_info call{};
      require(ptrace(PTRACE_GET_SYSCALL_INFO, pid_, sizeof call, &call) > 0, "ptrace");
      if (call.op == PTRACE_SYSCALL_INFO_ENTRY && wanted(call.entry)) return call;
    }
  }
  void detach() const {
    if (set(kNone, 0)) ptrace(PTRACE_DETACH, pid_, 0, 0);
  }

  bool has_stopped() const { return waitpid(pid_, nullptr, WNOHANG) == pid_; }
  void await_stop() const {
    require(eventually([&] { return has_stopped(); }), "awaiting the traced peer");
  }

 private:
  pid_t pid_;
};

}  // namespace hv::test
