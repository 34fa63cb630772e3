// A send's payload may wait, with its CQE, for the target to poll. Later requests still come after
// it, whatever the target is doing.
#include <gtest/gtest.h>

#include <array>
#include <csignal>

#include "../../src/base/newer_verbs.hpp"
#include "promises/controlled_peer.hpp"
#include "promises/mirror.hpp"

namespace hv::test {
namespace {

// In the CQE, in each size of cell, and in those that only a stream uses.
constexpr std::array kPayloads{8U, 32U, 33U, 4096U, 8192U, 20'000U, 128U << 10};

Options with_flushes() {
  Options options = Mirror::kOptions;
  options.send_ops = newer::kQpExWithFlush;
  options.mr_access |= newer::kAccessFlushGlobal;
  return options;
}

class AfterAPayload : public testing::TestWithParam<Activity> {
 protected:
  AfterAPayload() { join(target, self); }

  // Has the target at its activity during `requests`, which may send that many messages.
  void run(uint32_t receives, uint32_t stride, uint32_t wrap, auto requests) {
    mirror.post_receives(target, receives, stride, wrap);
    const uint64_t before = mirror.messages();
    Occupied occupied(target, GetParam());
    requests();
    occupied.finish(mirror.messages() - before);
    mirror.expect_same(target);
  }

  // Each follower gets a payload of each kind. The buffer is compared after each, since the next
  // would cover a payload that was placed late.
  void after_each_payload(auto follow) {
    for (const uint32_t length : kPayloads) {
      SCOPED_TRACE(std::to_string(length) + " bytes");
      // The second message finds the fast path open, or a stream under way.
      run(3, 8, 64, [&] {
        mirror.send(length);
        follow(mirror.send(length), length);
      });
    }
  }

  ControlledPeer target{with_flushes()};
  Endpoint self{with_flushes()};
  Mirror mirror{self};
};

TEST_P(AfterAPayload, AWriteStays) {
  after_each_payload([&](uint32_t at, uint32_t length) { mirror.write(at + length - 1, 8); });
  after_each_payload([&](uint32_t at, uint32_t) { mirror.list(kWrite, at, 8); });
  after_each_payload([&](uint32_t at, uint32_t) { mirror.write_with_immediate(at, 100); });
}

TEST_P(AfterAPayload, AReadSeesIt) {
  after_each_payload([&](uint32_t at, uint32_t length) { mirror.read(at + length - 1, 1); });
  after_each_payload([&](uint32_t, uint32_t length) { mirror.read(0, length + 64); });
}

TEST_P(AfterAPayload, ALongSendStays) {
  after_each_payload([&](uint32_t, uint32_t) { mirror.send(Mirror::kLongest); });
}

TEST_P(AfterAPayload, AFlushMakesItVisibleToOtherQps) {
  const size_t other = self.add_qp();
  join(target, self, target.add_qp(), other);
  after_each_payload([&](uint32_t at, uint32_t length) {
    const Card& remote = self.links[0].remote;
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
    ibv_wr_start(qp);
    qp->wr_id = 1;
    qp->wr_flags = IBV_SEND_SIGNALED;
    newer::wr_flush(qp)(qp, remote.rkey, remote.address + at, length, newer::kFlushGlobal,
                        newer::kFlushRange);
    ASSERT_EQ(ibv_wr_complete(qp), 0);
    ASSERT_EQ(self.next(), done(1));
    mirror.read_through(other, at, length);
  });
}

TEST_P(AfterAPayload, MoreMessagesThanTheCellsHoldStayInOrder) {
  for (const auto& [length, count] :
       {std::pair{500U, 600U}, {4000U, 150U}, {8000U, 40U}, {100'000U, 20U}}) {
    // Apart while there is room, and then each over the one before.
    for (const uint32_t stride : {length, 24U}) {
      SCOPED_TRACE(std::to_string(length) + " bytes, every " + std::to_string(stride));
      run(count, stride, Mirror::kLongest, [&, bytes = length, messages = count] {
        for (uint32_t i = 0; i < messages; ++i) mirror.send(bytes);
      });
    }
  }
}

TEST_P(AfterAPayload, ThousandsArePlacedBeforeOneRequest) {
  constexpr uint32_t kCount = Mirror::kMostReceives - 1;
  run(kCount, 24, Mirror::kLongest, [&] {
    const uint32_t first = mirror.send(32);
    for (uint32_t i = 1; i < kCount; ++i) mirror.send(1 + mirror.below(32));
    mirror.write(first, 8);
    mirror.read(0, Mirror::kLongest);
  });
}

TEST_P(AfterAPayload, AnyMixOfRequestsTakesEffectInOrder) {
  // Each request that overlaps costs a millisecond while the target is stopped.
  const uint32_t messages = GetParam() == Activity::kStopped ? 40 : 2000;
  for (uint32_t round = 0; round < rounds(3) && !HasFailure(); ++round) {
    run(messages, 1000, 4096, [&] {
      for (uint32_t i = 0; i < messages; ++i) {
        const uint32_t at = mirror.send(mirror.any_length());
        if (mirror.below(2) == 0) mirror.any_copy();
        if (mirror.below(8) == 0 && GetParam() != Activity::kStopped) mirror.add(at);
      }
    });
  }
}

TEST_P(AfterAPayload, AnAtomicSeesItAndStays) {
  if (GetParam() != Activity::kStopped)
    return after_each_payload([&](uint32_t at, uint32_t length) { mirror.add(at + length - 1); });
  after_each_payload([&](uint32_t at, uint32_t length) {
    // By then the requester has placed the payloads itself, and its atomic waits.
    const std::jthread resumer([&] {
      std::this_thread::sleep_for(kGlance);
      target.resume();
    });
    mirror.add(at + length - 1);
  });
}

INSTANTIATE_TEST_SUITE_P(Target, AfterAPayload,
                         testing::Values(Activity::kIdle, Activity::kPolling, Activity::kStopped,
                                         Activity::kInterrupted),
                         [](const auto& test) { return name_of(test.param); });

class UnpolledPayloads : public testing::Test {
 protected:
  UnpolledPayloads() { join(target, self); }

  ControlledPeer target{Mirror::kOptions};
  Endpoint self{Mirror::kOptions};
  Mirror mirror{self};
};

TEST_F(UnpolledPayloads, ArePlacedByTheQpsErrorResetOrDestruction) {
  const std::array<void (*)(Endpoint&), 3> endings{
      [](Endpoint& e) { EXPECT_EQ(set_state(e.qp(), IBV_QPS_ERR), 0); },
      [](Endpoint& e) { EXPECT_EQ(set_state(e.qp(), IBV_QPS_RESET), 0); },
      [](Endpoint& e) { e.links.clear(); }};
  for (const auto ending : endings) {
    target([](Endpoint& e) { EXPECT_EQ(set_state(e.qp(), IBV_QPS_RESET), 0); });
    ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
    join(target, self);
    mirror.post_receives(target, kPayloads.size(), 30'000);
    for (const uint32_t length : kPayloads) mirror.send(length);
    target(ending);
    mirror.expect_same(target);
  }
}

// The requester is halted while it places a stopped target's payloads, one system call each. The
// target resumes, polls them all and uses their buffers again.
void halt_a_takeover(int signal_number, uint32_t trials) {
  constexpr uint32_t kCount = 2000;
  constexpr uint32_t kLength = 32;
  std::vector<std::optional<Peer>> requesters(trials);
  for (auto& requester : requesters) requester.emplace(Mirror::kOptions);
  Peer target(Mirror::kOptions);
  std::mt19937 random = seeded_random();
  for (auto& requester : requesters) {
    const size_t qp = target.add_qp();
    join(*requester, target, 0, qp);
    target([qp](Endpoint& e) {
      for (uint64_t id = 0; id < kCount; ++id)
        e.receive({.id = id, .length = kLength, .offset = id * kLength, .qp = qp});
    });
    target.stop();
    requester->launch([signal_number, delay = 900'000 + random() % 2'000'000](Endpoint& e) {
      fill(e.buffer.part(0, kLength), 1);
      for (uint32_t i = 0; i < kCount; ++i) require_zero(e.execute({.length = kLength}), "a send");
      signal_myself_in(signal_number, static_cast<long>(delay));
      EXPECT_EQ(e.execute({.op = IBV_WR_RDMA_READ, .offset = kPage}), IBV_WC_SUCCESS);
    });
    signal_number == SIGKILL ? requester->await_kill() : requester->await_stop();
    target.resume();
    target([](Endpoint& e) {
      for (uint64_t id = 0; id < kCount; ++id) {
        ASSERT_EQ(e.next(), done(id));
        ASSERT_TRUE(holds(e.buffer.part(id * kLength, kLength), 1)) << "message " << id;
        fill(e.buffer.part(id * kLength, kLength), 0);
      }
    });
    if (signal_number != SIGKILL) {
      requester->resume();
      requester->result();
    }
    ASSERT_TRUE(target.untouched()) << "a payload was placed after it had been polled";
  }
}

TEST(ATakeover, ThatIsStoppedDelaysNoPollAndPlacesNothingLate) {
  halt_a_takeover(SIGSTOP, rounds(10));
}
TEST(ATakeover, ThatIsKilledLosesNoPayload) { halt_a_takeover(SIGKILL, rounds(10)); }

TEST(AKilledSender, LeavesItsPayloadsToBePolled) {
  auto [sender, self] = Pair(Mirror::kOptions);
  sender.fill(0, kPayloads.back(), 1);
  uint32_t offset = 0;
  for (const uint32_t length : kPayloads) {
    self.receive({.id = offset, .length = length, .offset = offset});
    ASSERT_EQ(sender.execute({.length = length}), IBV_WC_SUCCESS);
    offset += length;
  }
  sender.kill();
  std::this_thread::sleep_for(kGlance);  // For the background thread to clear up.
  for (const uint32_t length : kPayloads) {
    const ibv_wc wc = self.next();
    ASSERT_EQ(wc.status, IBV_WC_SUCCESS);
    EXPECT_TRUE(holds(self.buffer.part(wc.wr_id, length), 1)) << length << " bytes";
  }
}

}  // namespace
}  // namespace hv::test
