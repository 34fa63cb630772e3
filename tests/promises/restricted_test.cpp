// A sandbox, dropped privileges or a late greeting change the way to a peer's memory, and never a
// result.
#include <gtest/gtest.h>

#include <array>
#include <csignal>

#include "promises/controlled_peer.hpp"
#include "promises/mirror.hpp"
#include "promises/restrictions.hpp"

namespace hv::test {
namespace {

void nothing() {}

void become_undumpable() { require_zero(prctl(PR_SET_DUMPABLE, 0), "PR_SET_DUMPABLE"); }

// With capabilities a process may reach one that is not dumpable.
void become_ordinary() {
  if (geteuid() != 0) return;
  become_nobody();
  require_zero(prctl(PR_SET_DUMPABLE, 1), "PR_SET_DUMPABLE");
}

// Both ends do both.
struct Restriction {
  const char* name;
  void (*before_opening)();
  void (*when_connected)();
};

constexpr std::array<Restriction, 5> kRestrictions{{
    {"Sandbox", refuse_process_vm, nothing},
    {"SandboxEnteredLater", nothing, refuse_process_vm},
    {"ChangeOfUser", nothing, become_nobody},
    {"Undumpable", [] { become_ordinary(), become_undumpable(); }, nothing},
    {"UndumpableLater", become_ordinary, become_undumpable},
}};

// Its retries would run out within a glance, if waiting for the target counted as one.
Options impatient() {
  Options options = Mirror::kOptions;
  options.timeout = 8;
  options.retry_cnt = 1;
  return options;
}

void mix_requests(Mirror& mirror, ControlledPeer& target, Activity activity) {
  constexpr uint32_t kMessages = 30;
  SCOPED_TRACE(name_of(activity));
  mirror.post_receives(target, kMessages, 1000, 4096);
  Occupied occupied(target, activity);
  for (uint32_t i = 0; i < kMessages; ++i) {
    const uint32_t at = mirror.send(mirror.any_length());
    mirror.any_copy();
    if (mirror.below(2) == 0) mirror.add(at);
  }
  occupied.finish(kMessages);
  mirror.expect_same(target);
}

class Restricted : public testing::TestWithParam<Restriction> {
 protected:
  void SetUp() override {
    if (GetParam().when_connected == become_nobody && geteuid() != 0)
      GTEST_SKIP() << "only root can become another user";
  }

  // In a child, since no restriction can be undone.
  static void run(void (*requests)(Mirror&, ControlledPeer&, Endpoint&)) {
    Process().call([requests, restriction = GetParam()] {
      restriction.before_opening();
      ControlledPeer target(Mirror::kOptions);
      Endpoint self(impatient());
      join(target, self);
      Mirror mirror(self);
      for (int i = 0; i < 10; ++i) mirror.any_copy();
      target.call(restriction.when_connected);
      restriction.when_connected();
      requests(mirror, target, self);
    });
  }
};

TEST_P(Restricted, ASendWaitsInEachSgeOfItsReceive) {
  run([](Mirror&, ControlledPeer& target, Endpoint& self) {
    constexpr uint32_t kPart = 200;
    for (uint32_t seed = 1; seed < 20; ++seed) {
      target([](Endpoint& e) {
        require_zero(e.try_receive({}, {e.sge(0, kPart), e.sge(kPart, kPart)}), "ibv_post_recv");
      });
      fill(self.buffer.part(0, 2 * kPart), seed);
      {
        // The target serves the first part when it resumes, and is stopped again for the second.
        const Stopped stopped(target);
        self.post({.length = 2 * kPart});
      }
      {
        const Stopped stopped(target);
        ibv_poll_cq(self.cq, 0, nullptr);
      }
      ASSERT_EQ(self.next().status, IBV_WC_SUCCESS);
      ASSERT_EQ(target.next_receive().byte_len, 2 * kPart);
      ASSERT_TRUE(target.holds(0, 2 * kPart, seed));
    }
  });
}

TEST_P(Restricted, RequestsOfEveryKindTakeEffectInOrder) {
  run([](Mirror& mirror, ControlledPeer& target, Endpoint&) {
    for (uint32_t round = 0; round < rounds(1); ++round) {
      for (const auto activity : {Activity::kIdle, Activity::kPolling, Activity::kInterrupted})
        mix_requests(mirror, target, activity);
    }
  });
}

TEST_P(Restricted, AStoppedTargetAcceptsSendsAndFailsNothing) {
  run([](Mirror& mirror, ControlledPeer& target, Endpoint&) {
    mirror.post_receives(target, 4, 8, 64);
    Occupied stopped(target, Activity::kStopped);
    for (const uint32_t length : {8, 1000, 8192}) mirror.send(length);
    const std::jthread resumer([&] {
      std::this_thread::sleep_for(kGlance);
      target.resume();
    });
    mirror.write(0, Mirror::kLongest);
    mirror.send(100);
    mirror.read(0, Mirror::kLongest);
    stopped.finish(4);
    mirror.expect_same(target);
  });
}

TEST_P(Restricted, ATargetThatIsKilledFailsTheRequestThatWaits) {
  run([](Mirror&, ControlledPeer& target, Endpoint& self) {
    target.stop();
    self.post({.op = kWrite, .id = 1, .length = Mirror::kLongest});
    self.post({.op = IBV_WR_RDMA_READ, .id = 2});
    EXPECT_TRUE(stays_empty(self.cq));
    target.kill();
    EXPECT_EQ(self.next(), failed(1, IBV_WC_RETRY_EXC_ERR));
    EXPECT_EQ(self.next(), flushed(2));
  });
}

INSTANTIATE_TEST_SUITE_P(By, Restricted, testing::ValuesIn(kRestrictions),
                         [](const auto& test) { return test.param.name; });

// The requester has taken the SRQ's receive, but is between two tries, and shows no hazard pointer.
TEST(AnUnfinishedMessage, LeavesItsReceiveInTheSrqWhenTheQpFails) {
  Peer target({.srq_depth = 1});
  Peer requester;
  Endpoint neighbour;
  requester.call(refuse_process_vm);
  join(target, requester);
  join(target, neighbour, target.add_qp());
  target.receive({.id = 7});
  target.stop();
  requester.post({.op = IBV_WR_RDMA_WRITE_WITH_IMM});
  const Stopped stopped(requester);
  target.resume();
  ASSERT_EQ(target([](Endpoint& e) { return set_state(e.qp(), IBV_QPS_ERR); }), 0);
  ASSERT_EQ(neighbour.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(target.next(), done(7));
}

// Connecting waits only so long for the peer's greeting.
void connect_to_a_stopped_peer(bool sandboxed) {
  Process().call([sandboxed] {
    if (sandboxed) refuse_process_vm();
    ControlledPeer target(Mirror::kOptions);
    Endpoint self(Mirror::kOptions);
    const Card card = target.card();
    {
      const Stopped stopped(target);
      self.connect(card);
    }
    target.connect(self.card());
    Mirror mirror(self);
    mix_requests(mirror, target, Activity::kIdle);
    if (sandboxed) return;
    const Stopped stopped(target);
    mirror.write(0, 4096);
    mirror.read(0, 8192);
  });
}

TEST(ALateGreeting, LosesNoDatagram) {
  Peer target({.type = IBV_QPT_UD});
  Endpoint self({.type = IBV_QPT_UD});
  target.connect(self.card());
  const Card card = target.card();
  for (uint64_t id = 0; id < 4; ++id) target.receive({.id = id});
  {
    const Stopped stopped(target);
    self.connect(card);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  }
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(target.next_receive(), done(id));
}

TEST(ALateGreeting, ChangesNoResult) { connect_to_a_stopped_peer(false); }
TEST(ALateGreeting, ChangesNoResultInASandbox) { connect_to_a_stopped_peer(true); }

}  // namespace
}  // namespace hv::test
