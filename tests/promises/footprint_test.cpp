// What the library costs a machine: no remains, no idle work and no output.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <sstream>

#include "promises/proc.hpp"
#include "scale/usage.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

// Traffic in both directions, with an event, a wait for a receive, and an error.
void work(Endpoint& first, Endpoint& second) {
  join(first, second);
  join(first, second, first.add_qp(), second.add_qp());
  EXPECT_EQ(ibv_req_notify_cq(second.cq, 0), 0);
  first.post({});
  second.receive({});
  EXPECT_EQ(first.next(), done(0));
  EXPECT_EQ(second.next(), done(0));
  EXPECT_EQ(second.execute({.op = IBV_WR_RDMA_WRITE, .rkey = 0, .qp = 1}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(first.try_post({.op = IBV_WR_TSO}), EINVAL);
}

void open_work_and_close() {
  Endpoint first;
  Endpoint second({.memory = Memory::kSharedFile});
  work(first, second);
}

TEST(Remains, AKilledProcessLeavesNoFileSegmentOrName) {
  std::set<ino_t> inherited;
  for (const Descriptor& descriptor : descriptors_of(getpid())) inherited.insert(descriptor.inode);
  Peer peer;
  const std::set<ino_t> segments = memfds_of(peer.pid());
  const std::set<std::string> names = socket_names_of(peer.pid());
  ASSERT_FALSE(segments.empty());
  ASSERT_FALSE(names.empty());
  Endpoint self;
  join(peer, self);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);

  // It has nothing that the kernel would not take away with it.
  for (const std::string& name : names) EXPECT_EQ(name[0], '@') << name;
  for (const Mapping& mapping : mappings_of(peer.pid())) {
    EXPECT_TRUE(mapping.permissions != "rw-s" || is_memfd(mapping.name)) << mapping.name;
  }
  for (const Descriptor& descriptor : descriptors_of(peer.pid())) {
    const std::string& target = descriptor.target;
    const bool is_file = target[0] == '/' && !is_memfd(target) && !target.starts_with("/proc/") &&
                         !target.starts_with("/dev/null");
    EXPECT_TRUE(!is_file || inherited.contains(descriptor.inode)) << target;
  }

  // And its peer lets go of it.
  peer.kill();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_RETRY_EXC_ERR);
  self.links.clear();
  EXPECT_TRUE(eventually([&] { return disjoint(segments, memfds_of(getpid())); }));
  for (const std::string& name : names) EXPECT_FALSE(socket_names_of(getpid()).contains(name));
}

TEST(Remains, AChildDoesNotHideItsParentsDeath) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  // The grandchild outlives its parent, and ends when the last writer of this pipe does.
  const std::string pipe_end =
      "/proc/" + std::to_string(peer.pid()) + "/fd/" + std::to_string(peer.call([] {
        std::array<int, 2> ends{};
        require_zero(pipe(ends.data()), "pipe");
        if (fork() == 0) {
          close(ends[1]);
          char byte = 0;
          _exit(static_cast<int>(read(ends[0], &byte, 1)));
        }
        return ends[1];
      }));
  const int writer = open(pipe_end.c_str(), O_WRONLY);
  ASSERT_GE(writer, 0);
  peer.kill();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_RETRY_EXC_ERR);
  close(writer);
}

TEST(Remains, OpeningAndClosingLeaksNoDescriptorSegmentOrThread) {
  const auto usage = [] {
    const auto mappings = mappings_of(getpid());
    return std::array{
        descriptors_of(getpid()).size(), threads_of(getpid()).size(),
        static_cast<size_t>(std::ranges::count_if(mappings, is_memfd, &Mapping::name))};
  };
  open_work_and_close();
  const auto before = usage();
  for (int round = 0; round < 10; ++round) open_work_and_close();
  EXPECT_TRUE(eventually([&] { return std::ranges::equal(usage(), before, std::less_equal{}); }));
}

TEST(Remains, AProgramThatItStartsInheritsNoDescriptor) {
  std::set<std::string> before;
  for (const Descriptor& descriptor : descriptors_of(getpid()))
    before.insert(descriptor.path + descriptor.target);
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);
  for (const Descriptor& descriptor : descriptors_of(getpid())) {
    if (before.contains(descriptor.path + descriptor.target)) continue;
    const int number = std::stoi(descriptor.path.substr(descriptor.path.rfind('/') + 1));
    EXPECT_NE(fcntl(number, F_GETFD), 0) << descriptor.target;
  }
}

// The lines of a thread's status that contain `word`.
std::string status_lines(const std::string& thread, const std::string& word) {
  std::string found;
  std::istringstream lines(read_file(thread + "/status"));
  for (std::string line; std::getline(lines, line);) {
    if (line.find(word) != std::string::npos) found += line + "\n";
  }
  return found;
}

// Whether the thread comes to sleep that long without a break.
bool falls_asleep(const std::string& thread, Clock::duration at_least) {
  return eventually([&] {
    const std::string before = status_lines(thread, "ctxt_switches");
    std::this_thread::sleep_for(at_least);
    return status_lines(thread, "ctxt_switches") == before &&
           status_lines(thread, "State:").find("sleeping") != std::string::npos;
  });
}

// Opens the device, and returns the threads that this started.
std::set<std::string> library_threads(std::optional<Endpoint>& endpoint) {
  // A sanitizer starts a thread of its own along with the first other one.
  std::jthread([] {}).join();
  const std::set<std::string> others = threads_of(getpid());
  endpoint.emplace();
  endpoint->connect(endpoint->card(endpoint->add_qp()), 1);
  std::set<std::string> threads = threads_of(getpid());
  std::erase_if(threads, [&](const std::string& thread) { return others.contains(thread); });
  return threads;
}

TEST(Idle, TheLibrarysThreadNeverWakes) {
  Peer peer;
  Peer doomed;
  std::optional<Endpoint> self;
  const std::set<std::string> threads = library_threads(self);
  ASSERT_EQ(threads.size(), 1U);
  Endpoint second;
  work(*self, second);
  for (Peer* other : {&peer, &doomed}) {
    const size_t qp = self->add_qp();
    join(*other, *self, 0, qp);
    EXPECT_EQ(self->execute({.op = IBV_WR_RDMA_WRITE, .qp = qp}), IBV_WC_SUCCESS);
    EXPECT_EQ(other->execute(kSmallWrite), IBV_WC_SUCCESS);
  }
  doomed.kill();

  EXPECT_TRUE(falls_asleep(*threads.begin(), std::chrono::milliseconds(500)));
}

// The background thread spins for a while after a request that only it could execute.
TEST(Idle, ATargetSleepsAgainAfterABurstOfAtomics) {
  Peer client;
  std::optional<Endpoint> self;
  const std::set<std::string> threads = library_threads(self);
  ASSERT_EQ(threads.size(), 1U);
  join(client, *self);
  client([](Endpoint& e) {
    for (int i = 0; i < 1000; ++i)
      ASSERT_EQ(e.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1}), IBV_WC_SUCCESS);
  });
  EXPECT_EQ(self->buffer.word(0), 1000U);
  EXPECT_TRUE(falls_asleep(*threads.begin(), std::chrono::milliseconds(300)));
}

TEST(Idle, TheLibrarysThreadTakesNoSignals) {
  std::optional<Endpoint> self;
  const std::set<std::string> threads = library_threads(self);
  ASSERT_EQ(threads.size(), 1U);
  const std::string line = status_lines(*threads.begin(), "SigBlk:");
  const uint64_t blocked = std::stoull(line.substr(line.find(':') + 1), nullptr, 16);
  for (const int number : {SIGINT, SIGTERM, SIGALRM, SIGUSR1, SIGCHLD, SIGRTMIN + 1}) {
    EXPECT_TRUE(blocked >> (number - 1) & 1) << "signal " << number;
  }
}

// The target sets about two megabytes aside for each peer's request ring and payload cells.
TEST(Rings, TakeMemoryOnlyAsTheyAreUsed) {
  Peer target;
  const MemoryGauge gauge(target.pid());
  const uint64_t alone = gauge.in_segment();
  Endpoint self;
  join(target, self);
  EXPECT_LE(gauge.in_segment() - alone, 8 * kPage);
  // Several times what the cells hold, but one message at a time.
  for (int i = 0; i < 500; ++i) {
    target.receive({});
    ASSERT_EQ(self.execute({.length = i % 2 == 0 ? 500 : kPage}), IBV_WC_SUCCESS);
    ASSERT_EQ(target.next(), done(0));
    ASSERT_EQ(self.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD}), IBV_WC_SUCCESS);
  }
  EXPECT_LE(gauge.in_segment() - alone, 32 * kPage);
}

// All that a child which runs `action` writes to stdout and stderr.
std::string output_of(void (*action)()) {
  const Buffer file(1, Memory::kSharedFile);
  Process child;
  child.call([&file, action] {
    const int log = open(file.path().c_str(), O_WRONLY | O_TRUNC);
    require(dup2(log, STDOUT_FILENO) >= 0 && dup2(log, STDERR_FILENO) >= 0, "dup2");
    action();
    fflush(nullptr);
  });
  child.finish();
  return read_file(file.path());
}

TEST(Output, ThereIsNoneEvenForErrors) { EXPECT_EQ(output_of(open_work_and_close), ""); }

TEST(Output, ABadSettingGetsOneLine) {
  const std::string output = output_of([] {
    setenv("HOSTVERBS_MEMORY", "sideways", 1);
    EXPECT_THROW(open_device(), std::system_error);
  });
  EXPECT_EQ(std::ranges::count(output, '\n'), 1) << output;
  EXPECT_NE(output.find("HOSTVERBS_MEMORY"), std::string::npos) << output;
}

}  // namespace
}  // namespace hv::test
