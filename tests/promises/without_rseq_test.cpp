// A requester that has no restartable sequences, as under valgrind, and so writes through
// /proc/PID/mem. CMakeLists.txt runs these tests with glibc's tunable for that.
#include <dlfcn.h>
#include <gtest/gtest.h>
#include <sys/rseq.h>

#include <algorithm>
#include <csignal>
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

  // Leaves the requester's write to a stopped target at the entry of its system call. That may be
  // process_vm_writev too, so that a test fails if the requester writes by the target's id.
  void stop_before_the_write() {
    debugger.emplace(requester.pid());
    requester.launch([](Endpoint& e) { return e.execute(kSmallWrite); });
    debugger->run_to([](const auto& entry) {
      return entry.nr == SYS_pwritev || (entry.nr == SYS_process_vm_writev && entry.args[2] != 0);
    });
  }

  Peer target;
  Peer requester;
  std::optional<Debugger> debugger;
};

TEST_F(WithoutRseq, AStopBeforeTheWriteSparesWhoeverGetsTheTargetsId) {
  if (!Stranger::kPossible) GTEST_SKIP() << "under a sanitizer";
  const uint64_t address = target.card().address;
  // Requesters know a process by its background thread, so each thread's id gets a stranger.
  const std::set<std::string> threads = threads_of(target.pid());
  target.stop();
  stop_before_the_write();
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

TEST_F(WithoutRseq, AStopBeforeTheWriteNeitherDelaysNorOutlastsDeregistration) {
  {
    const Stopped held(target);
    stop_before_the_write();
  }
  // A debugger stops every thread. The owner waits while one runs, as ThreadSanitizer's would.
  require_zero(kill(requester.pid(), SIGSTOP), "stopping the requester's other threads");
  target([](Endpoint& e) { e.mr.reset(); });
  requester.resume();
  debugger.reset();
  EXPECT_EQ(requester.result<ibv_wc_status>(), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(target.holds(0, 8, 0));
}

// The target changes the page by a call that the library does not hear of, as the loader does.
// A private mapping of a file is one of the regions whose pages may change in that way.
TEST_F(WithoutRseq, AWriteSparesAPageThatHasBecomeReadOnlyUnheard) {
  const ibv_mr region = target([](Endpoint& e) {
    const int file = memfd_create("file", MFD_CLOEXEC);
    require_zero(ftruncate(file, kPage), "ftruncate");
    auto* page =
        static_cast<uint8_t*>(mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0));
    close(file);
    e.mr = register_memory(e.pd, {page, kPage});
    const auto mprotect_in_libc = reinterpret_cast<decltype(&mprotect)>(
        dlsym(dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD), "mprotect"));
    require_zero(mprotect_in_libc(page, kPage, PROT_READ), "mprotect");
    return *e.mr;
  });
  requester([region](Endpoint& e) { e.aim_at(region); });
  EXPECT_EQ(requester.execute(kSmallWrite), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(WithoutRseq, AForkedChildDoesNotInheritThePeersMemory) {
  const auto memory_files = [](pid_t pid) {
    return std::ranges::count_if(descriptors_of(pid), [](const Descriptor& descriptor) {
      return descriptor.target.ends_with("/mem");
    });
  };
  Endpoint self;
  const auto before = memory_files(getpid());
  join(target, self, target.add_qp());
  ASSERT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_GT(memory_files(getpid()), before);
  Process child;
  EXPECT_EQ(child.call([=] { return memory_files(getpid()); }), 0);
}

}  // namespace
}  // namespace hv::test
