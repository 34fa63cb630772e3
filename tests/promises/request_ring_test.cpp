// A target that polls executes requests on its private memory itself. It may be stopped or killed
// in the middle of one, and only its atomics wait for it.
#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <cstring>

#include "promises/controlled_peer.hpp"
#include "promises/mirror.hpp"

namespace hv::test {
namespace {

struct Stream {
  const char* name;
  void (*request)(Mirror&);
};

constexpr std::array<Stream, 6> kStreams{{
    {"SmallWrites", [](Mirror& m) { m.write(m.below(64), 1 + m.below(64)); }},
    {"ListsOfWrites", [](Mirror& m) { m.list(kWrite, 0, 16); }},
    {"LongWrites", [](Mirror& m) { m.write(m.below(64), 64 << 10); }},
    {"WritesAndReads",
     [](Mirror& m) { m.below(2) == 0 ? m.write(0, 8192) : m.read(0, 1 + m.below(8192)); }},
    {"Sends", [](Mirror& m) { m.send(1 + m.below(m.below(2) == 0 ? 32 : 8192)); }},
    {"AnyCopies", [](Mirror& m) { m.any_copy(); }},
}};

// Requests go on until the signal, which the target has been told to expect, has had its effect.
void stream_until_halted(ControlledPeer& target, auto request) {
  for (const auto end = Clock::now() + kDeadline; !target.has_halted();) {
    if (Clock::now() > end) throw std::runtime_error("the target does not halt");
    for (int i = 0; i < 8; ++i) request();
  }
}

// A requester that has found its target absent leaves the ring alone for up to 255 requests.
void return_to_the_ring(Mirror& mirror) {
  for (int i = 0; i < 300; ++i) i % 32 == 0 ? mirror.add(0) : mirror.write(0, 8);
}

class PollingTarget : public testing::TestWithParam<Stream> {
 protected:
  // A stream of sends pauses when it has used up its receives.
  static constexpr uint32_t kReceives = 300;

  void request(Mirror& mirror, uint64_t most_messages) {
    if (mirror.messages() < most_messages) GetParam().request(mirror);
  }
};

TEST_P(PollingTarget, StoppedAtRandomMomentsHoldsUpNoCopy) {
  if (!copies_are_restartable()) GTEST_SKIP() << "no restartable sequences";
  ControlledPeer target(Mirror::kOptions);
  Endpoint self(Mirror::kOptions);
  join(target, self);
  Mirror mirror(self);
  uint64_t posted = 0;
  for (uint32_t round = 0; round < rounds(80) && !HasFailure(); ++round) {
    const uint64_t before = mirror.messages();
    mirror.post_receives(target, static_cast<uint32_t>(before + kReceives - posted), 8, 64);
    posted = before + kReceives;
    Occupied polling(target, Activity::kPolling);
    return_to_the_ring(mirror);
    target.signal_in(SIGSTOP, 50'000 + mirror.below(400'000));
    stream_until_halted(target, [&] { request(mirror, posted); });
    target.await_stop();
    // The rest of a copy that the target had begun would land on this.
    mirror.write(0, 68 << 10);
    mirror.read(0, 4096);
    polling.finish(mirror.messages() - before);
    mirror.expect_same(target);
  }
}

TEST_P(PollingTarget, KilledAtRandomMomentsGivesRetryExceeded) {
  std::vector<std::unique_ptr<ControlledPeer>> targets(4);
  for (auto& target : targets) target = std::make_unique<ControlledPeer>(Mirror::kOptions);
  Endpoint self(Mirror::kOptions);
  std::mt19937 random = seeded_random();
  for (auto& target : targets) {
    const size_t qp = self.add_qp();
    join(*target, self, 0, qp);
    Mirror mirror(self, qp);
    mirror.post_receives(*target, kReceives, 8, 64);
    target->start_polling();
    return_to_the_ring(mirror);
    target->signal_in(SIGKILL, static_cast<long>(50'000 + random() % 400'000));
    try {
      stream_until_halted(*target, [&] { request(mirror, kReceives); });
      mirror.write(0, 8);
      ADD_FAILURE() << "a write to a dead process succeeded";
    } catch (const FailedRequest& failure) {
      EXPECT_EQ(failure.status, IBV_WC_RETRY_EXC_ERR);
    }
    target->await_kill();
    target.reset();
    ASSERT_EQ(set_state(self.qp(qp), IBV_QPS_RESET), 0);  // Drops the flushes of a list.
  }
}

INSTANTIATE_TEST_SUITE_P(Under, PollingTarget, testing::ValuesIn(kStreams),
                         [](const auto& test) { return test.param.name; });

// Its retries would run out within a glance, if waiting counted as one.
const Options kImpatient{.timeout = 8, .retry_cnt = 1};

class PrivateAtomic : public testing::Test {
 protected:
  static constexpr Request kIncrement{.op = kAdd, .compare_add = 1};

  PrivateAtomic() {
    join(target, self);
    join(target, self, target.add_qp(), self.add_qp());
  }

  // Returns what the word held.
  uint64_t increment(size_t qp) const {
    require_zero(self.execute({.op = kAdd, .offset = 8, .compare_add = 1, .qp = qp}), "an atomic");
    return self.buffer.word(8);
  }

  // The requester gives up an atomic that waits for a stopped target.
  void expect_to_be_abandoned(auto abandon) {
    EXPECT_EQ(increment(0), 0U);
    target.stop();
    self.post(kIncrement);
    EXPECT_TRUE(stays_empty(self.cq));
    abandon();
    fill(self.buffer.part(0, 8), 1);
    EXPECT_EQ(self.execute({.op = kWrite, .remote_offset = 8, .qp = 1}), IBV_WC_SUCCESS);
    target.resume();
    // As on an adapter it may have taken effect, but then before the next one.
    const uint64_t found = increment(1);
    EXPECT_TRUE(found == 1 || found == 2) << found;
    EXPECT_TRUE(stays_empty(self.cq));
    EXPECT_EQ(target.word(0), found + 1);
    EXPECT_TRUE(holds(self.buffer.part(0, 8), 1));
  }

  ControlledPeer target;
  Endpoint self{kImpatient};
};

TEST_F(PrivateAtomic, WaitsForAStoppedTargetAndHoldsUpOnlyItsOwnQp) {
  for (uint64_t count = 0; count < 4; count += 2) {
    target.stop();
    self.post({.op = kAdd, .id = 1, .compare_add = 1});
    self.post({.op = IBV_WR_RDMA_READ, .id = 2, .offset = 8});
    EXPECT_TRUE(stays_empty(self.cq));
    for (const auto op : {kWrite, IBV_WR_RDMA_READ}) {
      self.post({.op = op, .id = 3, .offset = 64, .remote_offset = 64, .qp = 1});
      EXPECT_EQ(self.next(), done(3));
    }
    target.resume();
    EXPECT_EQ(self.next(), done(1));
    EXPECT_EQ(self.next(), done(2));
    EXPECT_EQ(self.buffer.word(0), count);
    EXPECT_EQ(self.buffer.word(8), count + 1);
    EXPECT_EQ(increment(1), count + 1);
  }
}

TEST_F(PrivateAtomic, OfSeveralQpsWakeTheirSleeperWhenTheTargetResumes) {
  target.stop();
  for (const size_t qp : {0, 1})
    self.post({.op = kAdd, .offset = 8 * qp, .compare_add = 1, .qp = qp});
  ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
  EXPECT_FALSE(readable(self.channel->fd, kGlance));
  target.resume();
  EXPECT_TRUE(readable(self.channel->fd, kDeadline));
  for (int i = 0; i < 2; ++i) EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(self.buffer.word(0) + self.buffer.word(8), 1U);
  EXPECT_EQ(target.word(0), 2U);
}

TEST_F(PrivateAtomic, HappensOnceWhereverTheTargetIsStopped) {
  std::mt19937 random = seeded_random();
  uint64_t count = 0;
  target.start_polling();
  for (uint32_t round = 0; round < rounds(300); ++round) {
    target.signal_in(SIGSTOP, static_cast<long>(20'000 + random() % 200'000));
    for (bool stopped = false; !stopped; ++count) {
      self.post(kIncrement);
      ibv_wc wc{};
      bool completed = false;
      ASSERT_TRUE(eventually([&] {
        return (completed = ibv_poll_cq(self.cq, 1, &wc) == 1) || (stopped = target.has_halted());
      }));
      if (stopped) {
        target.await_stop();
        // This finds the request ring taken, or the target inside it.
        if (copies_are_restartable() && round % 2 == 0) {
          self.post({.op = kWrite, .id = 1, .remote_offset = 8, .qp = 1});
          for (ibv_wc other{}; (other = self.next()).wr_id != 1;) wc = other, completed = true;
        }
        target.resume();
      }
      ASSERT_EQ(completed ? wc : self.next(), done(0));
      ASSERT_EQ(self.buffer.word(0), count);
    }
  }
  target.stop_polling();
  EXPECT_EQ(target.word(0), count);
}

TEST_F(PrivateAtomic, FailsWhenItsStoppedTargetIsKilled) {
  target.stop();
  for (const size_t qp : {0, 1}) self.post({.op = kAdd, .qp = qp});
  EXPECT_TRUE(stays_empty(self.cq));
  target.kill();
  for (int i = 0; i < 2; ++i) EXPECT_EQ(self.next(), failed(0, IBV_WC_RETRY_EXC_ERR));
}

TEST_F(PrivateAtomic, IsFlushedWhileItWaits) {
  expect_to_be_abandoned([&] {
    EXPECT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
    EXPECT_EQ(self.next(), flushed(0));
  });
}

TEST_F(PrivateAtomic, LetsItsQpBeResetWhileItWaits) {
  expect_to_be_abandoned([&] { EXPECT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0); });
}

TEST_F(PrivateAtomic, LetsItsQpBeDestroyedWhileItWaits) {
  expect_to_be_abandoned([&] { self.links[0].qp.reset(); });
}

TEST_F(PrivateAtomic, LeavesAResultBufferAloneThatIsDeregisteredWhileItWaits) {
  auto result = register_memory(self.pd, self.buffer.part(0, 8));
  target.stop();
  self.post({.op = kAdd, .compare_add = 1, .lkey = result->lkey});
  EXPECT_TRUE(stays_empty(self.cq));
  result.reset();
  fill(self.buffer.part(0, 8), 1);
  target.resume();
  EXPECT_EQ(self.next(), failed(0, IBV_WC_LOC_PROT_ERR));
  EXPECT_LE(increment(1), 1U);
  EXPECT_TRUE(holds(self.buffer.part(0, 8), 1));
}

TEST(MappedAtomic, DoesNotWaitForAStoppedTarget) {
  const char* memory = getenv("HOSTVERBS_MEMORY");
  if (memory != nullptr && strcmp(memory, "copy") == 0) GTEST_SKIP() << "nothing is mapped";
  auto [target, self] = Pair({.memory = Memory::kSharedFile}, {});
  const Stopped stopped(target);
  for (uint64_t count = 0; count < 3; ++count) {
    ASSERT_EQ(self.execute({.op = kAdd, .compare_add = 1}), IBV_WC_SUCCESS);
    EXPECT_EQ(self.buffer.word(0), count);
  }
}

// The target watches its memory for a write's last byte, as a program's closing handshake may.
void tear_down_on_sight(bool polls, void (*tear_down)(Endpoint&)) {
  constexpr std::array kLengths{8U, 4096U, 64U << 10, 200'000U};
  auto [target, self] = Pair(Mirror::kOptions);
  fill(self.buffer.all(), 1);
  const Apart apart(target.pid());
  for (uint32_t round = 0; round < rounds(16); ++round) {
    const uint32_t length = kLengths[round % kLengths.size()];
    const size_t qp = self.add_qp();
    join(target, self, target.add_qp(), qp);
    target.launch([=](Endpoint& e) {
      uint8_t* last = e.buffer.data() + length - 1;
      ibv_wc wc{};
      for (const auto end = Clock::now() + kDeadline;
           __atomic_load_n(last, __ATOMIC_ACQUIRE) == 0 && Clock::now() < end;) {
        if (polls) ibv_poll_cq(e.cq, 1, &wc);
      }
      tear_down(e);
      EXPECT_TRUE(holds(e.buffer.part(0, length), 1));
      std::memset(e.buffer.data(), 0, length);
    });
    // A dense stream brings in the target's background thread, if the program does not poll.
    for (int i = 0; i < 400; ++i) {
      const auto op = i % 32 == 0 ? kAdd : kWrite;
      ASSERT_EQ(self.execute(
                    {.op = op, .offset = Mirror::kSpan, .remote_offset = Mirror::kSpan, .qp = qp}),
                IBV_WC_SUCCESS);
    }
    ASSERT_EQ(self.execute({.op = kWrite, .length = length, .qp = qp}), IBV_WC_SUCCESS) << length;
    target.result();
    ASSERT_TRUE(target.holds(0, length, 0)) << "a write of " << length << " bytes landed twice";
    target([](Endpoint& e) { e.mr = register_memory(e.pd, e.buffer.all()); });
  }
}

TEST(TheLastWrite, SucceedsThoughTheTargetDeregistersOnSight) {
  for (const bool polls : {true, false})
    tear_down_on_sight(polls, [](Endpoint& e) { e.mr.reset(); });
}

TEST(TheLastWrite, SucceedsThoughTheTargetDestroysItsQpOnSight) {
  for (const bool polls : {true, false})
    tear_down_on_sight(polls, [](Endpoint& e) { e.links.back().qp.reset(); });
}

}  // namespace
}  // namespace hv::test
