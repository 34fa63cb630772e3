// The wire beside many QPs, many pollers, slow verbs, and processes that leave in a hurry.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <atomic>
#include <deque>
#include <latch>

#include "support/peer.hpp"
#include "wire/address.hpp"

#undef NDEBUG
#include <cassert>

namespace hv::test {
namespace {

// For all the processes of a test. It lasts until they end.
template <class T>
T* make_shared_with_children() {
  void* pages = mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  require(pages != MAP_FAILED, "mmap");
  return new (pages) T{};
}

TEST(ManyQps, OfFourProcessesAllReachOneTarget) {
  constexpr size_t kSenders = 4;
  constexpr size_t kQps = HOSTVERBS_SANITIZED ? 100 : 1000;
  constexpr uint32_t kLength = 16 << 10;
  const Options options{.send_depth = 2, .recv_depth = 1, .cq_size = 2 * kQps};
  move_device_to_private_address();
  auto* cards = make_shared_with_children<std::array<std::array<Card, kQps>, kSenders>>();
  std::deque<Peer> senders;
  for (size_t i = 0; i < kSenders; ++i) senders.emplace_back(options);
  Endpoint self(options);
  fill(self.buffer.part(0, kLength), 1);

  for (size_t i = 0; i < kSenders; ++i) {
    const std::span<Card> list = (*cards)[i];
    senders[i]([=](Endpoint& e) {
      for (Card& card : list) card = e.card(e.add_qp());
    });
    for (Card& card : list) {
      const size_t qp = self.add_qp();
      self.connect(std::exchange(card, self.card(qp)), qp);
    }
    senders[i]([=](Endpoint& e) {
      for (size_t qp = 1; qp <= kQps; ++qp) e.connect(list[qp - 1], qp);
    });
  }
  for (Peer& sender : senders) {
    sender.launch([](Endpoint& e) {
      for (size_t qp = 1; qp <= kQps; ++qp) {
        e.post({.op = IBV_WR_RDMA_READ, .length = kLength, .qp = qp});
        e.post({.op = kWrite,
                .length = kLength,
                .offset = kLength,
                .remote_offset = kLength,
                .qp = qp});
      }
      for (size_t i = 0; i < 2 * kQps; ++i) ASSERT_EQ(e.next(), done(0));
    });
  }
  for (Peer& sender : senders) {
    sender.result();
    EXPECT_TRUE(sender.holds(0, kLength, 1));
  }
}

TEST(ManyQps, ThatAreDestroyedOrFailedLeaveTheirRoomToOthers) {
  move_device_to_private_address();
  Endpoint self({.timeout = 0});
  const Card nobody = self.card(self.add_qp());  // It stays in RESET.
  for (int i = 0; i < 100; ++i) {
    const size_t qp = self.add_qp();
    self.connect(nobody, qp);
    self.post({.op = kWrite, .length = 16 * kPage, .flags = 0, .qp = qp});
  }
  self.connect(self.card());
  self.post({.op = kWrite, .id = 1});
  for (size_t qp = 2; qp < self.links.size(); ++qp) {
    if (qp % 2 == 0) self.links[qp].qp.reset();
    if (qp % 2 == 1) require_zero(set_state(self.qp(qp), IBV_QPS_ERR), "ibv_modify_qp");
  }
  int flushes = 0;
  for (int i = 0; i < 51; ++i) {
    const ibv_wc completion = self.next();
    flushes += completion == flushed(0);
    EXPECT_TRUE(completion == flushed(0) || completion == done(1));
  }
  EXPECT_EQ(flushes, 50);
}

TEST(Pollers, AllProgressThoughTheyOutnumberTheProcessors) {
  move_device_to_private_address();
  Peer target;
  std::deque<Endpoint> ends(32);
  for (Endpoint& end : ends) join(target, end, target.add_qp());
  std::latch start(std::ssize(ends));
  std::deque<std::jthread> threads;
  const auto deadline = Clock::now() + kDeadline;
  for (const Endpoint& end : ends) {
    threads.emplace_back([&] {
      start.arrive_and_wait();
      for (int i = 0; i < 50; ++i) {
        end.post(kSmallWrite);
        ibv_wc completion{};
        while (ibv_poll_cq(end.cq, 1, &completion) == 0) ASSERT_LT(Clock::now(), deadline);
        ASSERT_EQ(completion, done(0));
      }
    });
  }
}

// A parent domain's allocator runs inside ibv_create_qp.
TEST(ASlowVerb, StallsNeitherPacketsNorTimers) {
  move_device_to_private_address(2);
  Peer peer;
  move_device_to_private_address();
  Endpoint self;
  join(peer, self);
  self.options.timeout = 8;
  const size_t unanswered = self.add_qp();
  self.connect(peer.card(peer.add_qp()), unanswered);

  struct Latches {
    std::latch entered{1};
    std::latch released{1};
  } latches;
  ibv_parent_domain_init_attr attr{
      .pd = self.pd,
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc =
          [](ibv_pd*, void* context, size_t, size_t, uint64_t) {
            auto& [entered, released] = *static_cast<Latches*>(context);
            if (!entered.try_wait()) entered.count_down();
            released.wait();
            return IBV_ALLOCATOR_USE_DEFAULT;
          },
      .free = [](ibv_pd*, void*, void*, uint64_t) {},
      .pd_context = &latches};
  const Owned<ibv_pd> domain = own(ibv_alloc_parent_domain(self.context, &attr));
  const std::jthread slow([&, init = self.qp_init_attributes()]() mutable {
    EXPECT_EQ(refusal(ibv_create_qp(domain, &init)), 0);
  });
  latches.entered.wait();
  EXPECT_NO_THROW(EXPECT_EQ(self.execute({.op = kWrite, .qp = unanswered}), IBV_WC_RETRY_EXC_ERR));
  EXPECT_NO_THROW(for (int i = 0; i < 10; ++i)
                      EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS));
  latches.released.count_down();
}

class AResize : public testing::TestWithParam<ibv_qp_type> {};

TEST_P(AResize, CostsASenderWithoutRetriesNoMessage) {
  constexpr uint64_t kBurst = 8;
  const Options options{.type = GetParam(), .mtu = IBV_MTU_256, .rnr_retry = 0};
  const uint32_t length = GetParam() == IBV_QPT_UD ? 200 : 700;
  move_device_to_private_address(2);
  Peer peer(options);
  move_device_to_private_address();
  Endpoint self(options);
  join(peer, self);
  // A resize visits each QP, so these make it last.
  for (int i = 0; i < 500; ++i) self.add_qp();
  const std::jthread resizer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::microseconds(100)))
      ASSERT_EQ(ibv_resize_cq(self.cq, 256), 0);
  });
  for (int burst = 0; burst < 300; ++burst) {
    for (uint64_t id = 0; id < kBurst; ++id) self.receive({.id = id, .length = kPage});
    peer.launch([=](Endpoint& e) {
      for (uint32_t n = 0; n < kBurst; ++n) e.post({.length = length + n});
      for (uint32_t n = 0; n < kBurst; ++n) ASSERT_EQ(e.next(), done(0));
    });
    for (uint64_t id = 0; id < kBurst; ++id) {
      const ibv_wc completion = self.next();
      ASSERT_EQ(completion, done(id));
      ASSERT_EQ(completion.byte_len,
                length + id + (GetParam() == IBV_QPT_UD ? sizeof(ibv_grh) : 0));
    }
    peer.result();
  }
}

INSTANTIATE_TEST_SUITE_P(OfTheCq, AResize, testing::Values(IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD));

struct Exit {
  const char* name;
  void (*leave)();
  int status;  // As waitpid gives it.
};

class Leaving : public testing::TestWithParam<Exit> {};

// It polls without pause, and so delays its ACKs. A message with an immediate is the last.
[[noreturn]] void receive_and_leave(std::array<std::atomic<bool>, 2>& ready,
                                    std::array<Card, 2>& cards, void (*leave)()) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  Endpoint self;
  cards[0] = self.card();
  ready[0] = true;
  eventually([&] { return ready[1].load(); });
  self.connect(cards[1]);
  self.receive({});
  for (ibv_wc completion{}; !(completion.wc_flags & IBV_WC_WITH_IMM);) {
    self.receive({});
    while (ibv_poll_cq(self.cq, 1, &completion) == 0) {
    }
  }
  leave();
  _exit(99);
}

TEST_P(Leaving, AcknowledgesWhatWasPolled) {
  move_device_to_private_address(2);
  auto& ready = *make_shared_with_children<std::array<std::atomic<bool>, 2>>();
  auto& cards = *make_shared_with_children<std::array<Card, 2>>();
  const pid_t child = fork();
  if (child == 0) receive_and_leave(ready, cards, GetParam().leave);
  move_device_to_private_address();
  Endpoint self;
  ASSERT_TRUE(eventually([&] { return ready[0].load(); }));
  self.connect(cards[0]);
  cards[1] = self.card();
  ready[1] = true;
  ASSERT_EQ(self.execute({}), IBV_WC_SUCCESS);
  for (const auto end = Clock::now() + 3 * kGlance; Clock::now() < end;)
    ASSERT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.op = IBV_WR_SEND_WITH_IMM}), IBV_WC_SUCCESS);
  int status = 0;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status & ~WCOREFLAG, GetParam().status);
}

constexpr int kSeven = 7 << 8;
constexpr const char* kShell = "/bin/sh";
// NOLINTBEGIN(modernize-avoid-c-arrays)
char* const kWords[] = {const_cast<char*>("sh"), const_cast<char*>("-c"),
                        const_cast<char*>("exit ${STATUS-7}"), nullptr};
char* const kVariables[] = {const_cast<char*>("STATUS=8"), nullptr};
// NOLINTEND(modernize-avoid-c-arrays)
constexpr int kEight = 8 << 8;

INSTANTIATE_TEST_SUITE_P(
    By, Leaving,
    testing::Values(
        Exit{"exit", [] { _exit(7); }, kSeven}, Exit{"Exit", [] { _Exit(7); }, kSeven},
        Exit{"quick_exit", [] { quick_exit(7); }, kSeven}, Exit{"abort", [] { abort(); }, SIGABRT},
        Exit{"assert", [] { assert(getpid() == 0); }, SIGABRT},
        Exit{"assert_perror", [] { assert_perror(EIO); }, SIGABRT},
        Exit{"daemon", [] { _exit(daemon(1, 1)); }, 0},
        Exit{"closefrom", [] { closefrom(STDERR_FILENO + 1), _exit(7); }, kSeven},
        Exit{"execv", [] { execv(kShell, kWords); }, kSeven},
        Exit{"execvp", [] { execvp("sh", kWords); }, kSeven},
        Exit{"execve", [] { execve(kShell, kWords, kVariables); }, kEight},
        Exit{"execvpe", [] { execvpe("sh", kWords, kVariables); }, kEight},
        Exit{"fexecve", [] { fexecve(open(kShell, O_RDONLY), kWords, kVariables); }, kEight},
        Exit{"execveat", [] { execveat(AT_FDCWD, kShell, kWords, kVariables, 0); }, kEight},
        Exit{"execl", [] { execl(kShell, "sh", "-c", kWords[2], nullptr); }, kSeven},
        Exit{"execlp", [] { execlp("sh", "sh", "-c", kWords[2], nullptr); }, kSeven},
        Exit{"execle", [] { execle(kShell, "sh", "-c", kWords[2], nullptr, kVariables); }, kEight}),
    [](const auto& each) { return each.param.name; });

}  // namespace
}  // namespace hv::test
