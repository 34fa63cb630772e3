// A process that is stopped at the one instruction where it does most harm. The processor's debug
// registers find that place without stepping, which would abort a restartable sequence.
#include <elf.h>
#include <gtest/gtest.h>
#include <linux/sched.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/rseq.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "promises/controlled_peer.hpp"

namespace hv::test {
namespace {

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
  __ptrace_syscall_info system_call() const {
    __ptrace_syscall_info call{};
    require(ptrace(PTRACE_GET_SYSCALL_INFO, pid_, sizeof call, &call) > 0, "ptrace");
    return call;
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

struct AtABreakpoint : testing::Test {
  void SetUp() override {
    if (__rseq_size == 0 || !may_trace()) GTEST_SKIP() << "needs rseq and ptrace";
  }
};

#ifdef __x86_64__
// A mailbox: one thread of the target polls a CQ, and another clears the word once it has seen it.
TEST_F(AtABreakpoint, AWriteWhoseLastStoreTheTargetHasJustMadeLandsOnce) {
  ControlledPeer target;
  Endpoint self;
  join(target, self);
  fill(self.buffer.all(), 1);
  // That thread then stops the process. The second word tells it that the store has been caught.
  const uint64_t word = target([](Endpoint& e) {
    auto* bytes = reinterpret_cast<uint64_t*>(e.buffer.data());
    keep(std::jthread([bytes](const std::stop_token& stop) {
      while (!stop.stop_requested() && __atomic_load_n(bytes + 1, __ATOMIC_ACQUIRE) == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      __atomic_store_n(bytes, 0, __ATOMIC_RELEASE);
      if (!stop.stop_requested()) raise(SIGSTOP);
    }));
    return address_of(bytes);
  });
  target.start_polling();
  Debugger debugger(target.pid());
  if (!debugger.set(Debugger::kAfterStore, word)) GTEST_SKIP() << "no debug registers";
  debugger.run();

  // Only a write that goes through the ring is the polling thread's store.
  bool trapped = false;
  const auto end = Clock::now() + kDeadline;
  while (!trapped && Clock::now() < end) {
    self.post(kSmallWrite);
    for (ibv_wc wc{}; ibv_poll_cq(self.cq, 1, &wc) == 0 && !trapped && Clock::now() < end;)
      trapped = debugger.has_stopped();
  }
  if (!trapped) {
    ptrace(PTRACE_INTERRUPT, target.pid(), 0, 0);
    debugger.await_stop();
    debugger.detach();
    target.stop_polling();
    GTEST_SKIP() << "the two never ran at the same time";
  }
  ASSERT_EQ(ptrace(PTRACE_POKEDATA, target.pid(), word + 8, 1), 0);
  EXPECT_EQ(self.next(), done(0));
  kill(target.pid(), SIGCONT);
  debugger.detach();
  target.stop_polling();
  EXPECT_EQ(
      target([](Endpoint& e) { return __atomic_load_n(&e.buffer.word(0), __ATOMIC_ACQUIRE); }), 0U);
}
#endif

// A fork with a chosen process id, which maps a page at `address` and waits. 0 if we may not.
pid_t stranger_with(pid_t id, uint64_t address) {
  clone_args arguments{.exit_signal = SIGCHLD, .set_tid = address_of(&id), .set_tid_size = 1};
  long child = -1;
  // The kernel frees a thread's id a moment after its process has been reaped.
  eventually([&] {
    return (child = syscall(SYS_clone3, &arguments, sizeof arguments)) >= 0 || errno != EEXIST;
  });
  if (child == 0) {
    auto* page = static_cast<volatile uint64_t*>(
        mmap(reinterpret_cast<void*>(address), kPage, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
    syscall(SYS_kill, syscall(SYS_getpid), SIGSTOP);
    _exit(*page == 0 ? 0 : 1);
  }
  if (child > 0) waitpid(static_cast<pid_t>(child), nullptr, WUNTRACED);
  return static_cast<pid_t>(std::max(child, 0L));
}

TEST_F(AtABreakpoint, ARequesterSparesWhoeverHasItsDeadTargetsProcessId) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer knows nothing of a bare clone";
#endif
  Peer target;
  Peer requester;
  join(target, requester);
  const uint64_t address = target.card().address;
  requester.fill(0, 8, 1);
  ASSERT_EQ(requester.execute(kSmallWrite), IBV_WC_SUCCESS);
  target.stop();  // Each write is now a system call.

  // The first shows which instruction makes that call, and with which id.
  Debugger debugger(requester.pid());
  requester.launch([](Endpoint& e) {
    for (int i = 0; i < 100; ++i) {
      if (const ibv_wc_status status = e.execute(kSmallWrite)) return status;
    }
    return IBV_WC_SUCCESS;
  });
  __ptrace_syscall_info call{};
  for (int calls = 0;
       call.op != PTRACE_SYSCALL_INFO_ENTRY || call.entry.nr != SYS_process_vm_writev; ++calls) {
    ASSERT_LT(calls, 10'000);
    debugger.run(PTRACE_SYSCALL);
    debugger.await_stop();
    call = debugger.system_call();
  }
  if (!debugger.set(Debugger::kBeforeInstruction,
                    call.instruction_pointer - Debugger::kSystemCallBytes))
    GTEST_SKIP() << "no debug registers";
  debugger.run();
  debugger.await_stop();

  target.kill();
  const pid_t stranger = stranger_with(static_cast<pid_t>(call.entry.args[0]), address);
  debugger.detach();
  EXPECT_EQ(requester.result<ibv_wc_status>(), IBV_WC_RETRY_EXC_ERR);
  if (stranger == 0) GTEST_SKIP() << "may not choose a process id";
  int status = -1;
  kill(stranger, SIGCONT);
  waitpid(stranger, &status, 0);
  EXPECT_EQ(status, 0) << "the write has reached another process";
}

}  // namespace
}  // namespace hv::test
