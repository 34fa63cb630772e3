// A process that is stopped at the one instruction where it does most harm. The processor's debug
// registers find that place without stepping, which would abort a restartable sequence.
#include <gtest/gtest.h>
#include <sys/rseq.h>

#include <csignal>
#include <thread>

#include "promises/controlled_peer.hpp"
#include "promises/debugger.hpp"
#include "promises/stranger.hpp"

namespace hv::test {
namespace {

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

TEST_F(AtABreakpoint, ARequesterSparesWhoeverHasItsDeadTargetsProcessId) {
  if (!Stranger::kPossible) GTEST_SKIP() << "under a sanitizer";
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
  const __ptrace_syscall_info call =
      debugger.run_to([](const auto& entry) { return entry.nr == SYS_process_vm_writev; });
  if (!debugger.set(Debugger::kBeforeInstruction,
                    call.instruction_pointer - Debugger::kSystemCallBytes))
    GTEST_SKIP() << "no debug registers";
  debugger.run();
  debugger.await_stop();

  target.kill();
  Stranger stranger(static_cast<pid_t>(call.entry.args[0]), address);
  debugger.detach();
  EXPECT_EQ(requester.result<ibv_wc_status>(), IBV_WC_RETRY_EXC_ERR);
  if (!stranger.exists()) GTEST_SKIP() << "may not choose a process id";
  EXPECT_TRUE(stranger.was_spared());
}

}  // namespace
}  // namespace hv::test
