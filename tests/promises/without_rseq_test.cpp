// A requester that has no restartable sequences, as under valgrind, is stopped just before each of
// the system calls of a write. CMakeLists.txt runs these tests with glibc's tunable for that.
#include <gtest/gtest.h>
#include <sys/rseq.h>

#include <filesystem>
#include <list>

#include "promises/controlled_peer.hpp"
#include "promises/debugger.hpp"
#include "promises/proc.hpp"
#include "promises/stranger.hpp"

namespace hv::test {
namespace {

class WithoutRseq : public testing::Test {
 protected:
  void SetUp() override {
    if (__rseq_size != 0 || !may_trace()) GTEST_SKIP() << "needs ptrace, and no rseq";
    join(target, requester);
    require_zero(requester.execute(kSmallWrite), "a first write");
    target.fill(0, 8, 0);
    requester.fill(0, 8, 1);
  }

  // Leaves the requester's write to a stopped target at the entry of a system call. A
  // process_vm_writev that has iovecs stands in for any, so that a test fails if that is used.
  void stop_at(uint64_t call) {
    debugger.emplace(requester.pid());
    requester.launch([](Endpoint& e) { return e.execute(kSmallWrite); });
    debugger->run_to([=](const auto& entry) {
      return entry.nr == call || (entry.nr == SYS_process_vm_writev && entry.args[2] != 0);
    });
  }

  void expect_stranger_spared(uint64_t call) {
    if (!Stranger::kPossible) GTEST_SKIP() << "under a sanitizer";
    const uint64_t address = target.card().address;
    // Requesters know a process by its background thread, so each thread's id gets a stranger.
    const std::set<std::string> threads = threads_of(target.pid());
    target.stop();
    stop_at(call);
    target.kill();
    std::list<Stranger> strangers;
    for (const std::string& path : threads)
      strangers.emplace_back(std::stoi(std::filesystem::path(path).filename()), address);
    debugger.reset();
    EXPECT_EQ(requester.result<ibv_wc_status>(), IBV_WC_RETRY_EXC_ERR);
    for (Stranger& stranger : strangers) {
      if (!stranger.exists()) GTEST_SKIP() << "may not choose a process id";
      EXPECT_TRUE(stranger.was_spared());
    }
  }

  Peer target;
  Peer requester;
  std::optional<Debugger> debugger;
};

TEST_F(WithoutRseq, AStopBeforeTheOpenSparesWhoeverGetsTheTargetsId) {
  expect_stranger_spared(SYS_openat);
}

TEST_F(WithoutRseq, AStopBeforeTheWriteSparesWhoeverGetsTheTargetsId) {
  expect_stranger_spared(SYS_pwritev);
}

TEST_F(WithoutRseq, AStopBeforeTheWriteNeitherDelaysNorOutlastsDeregistration) {
  {
    const Stopped held(target);
    stop_at(SYS_pwritev);
  }
  target([](Endpoint& e) { e.mr.reset(); });
  debugger.reset();
  EXPECT_EQ(requester.result<ibv_wc_status>(), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(target.holds(0, 8, 0));
}

}  // namespace
}  // namespace hv::test
