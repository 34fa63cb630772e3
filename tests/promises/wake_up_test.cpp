// A sender signals a sleeper's completion channel itself, through an eventfd that it has borrowed.
#include <fcntl.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "promises/controlled_peer.hpp"
#include "promises/proc.hpp"

namespace hv::test {
namespace {

size_t eventfds_of(pid_t pid) {
  return std::ranges::count(descriptors_of(pid), "anon_inode:[eventfd]", &Descriptor::target);
}

// The test is the sleeper.
struct Sleeper : Endpoint {
  Sleeper() { require(fcntl(channel->fd, F_SETFL, O_NONBLOCK) == 0, "fcntl"); }

  // Null if there is none.
  ibv_cq* take_event() const {
    ibv_cq* from = nullptr;
    void* ignored = nullptr;
    if (ibv_get_cq_event(channel, &from, &ignored) != 0) return nullptr;
    ibv_ack_cq_events(from, 1);
    return from;
  }

  ibv_cq* await_event() const {
    ibv_cq* from = nullptr;
    for (int tries = 0; !from && tries < 100 && readable(channel->fd, kDeadline); ++tries)
      from = take_event();
    if (!from) throw std::runtime_error("no event came");
    return from;
  }

  void arm(size_t index = 0) const {
    receive({.qp = index});
    require_zero(ibv_req_notify_cq(qp(index)->recv_cq, 0), "ibv_req_notify_cq");
  }

  // A QP with a CQ of its own on the channel. Returns its index.
  size_t add_cq() {
    cqs.push_back(own(ibv_create_cq(context, 4, nullptr, channel, 0), "ibv_create_cq"));
    ibv_qp_init_attr initial = qp_init_attributes();
    initial.send_cq = initial.recv_cq = cqs.back();
    links.push_back({.qp = own(ibv_create_qp(pd, &initial), "ibv_create_qp")});
    return links.size() - 1;
  }

  void destroy_last_cq() {
    links.pop_back();
    cqs.pop_back();
  }

  // A sender's first message asks for the eventfd, and a later one may find that it has come.
  void lend_channel(Peer& sender, size_t index = 0) {
    const size_t before = eventfds_of(sender.pid());
    join(sender, *this, 0, index);
    for (int i = 0; i < 3; ++i) {
      arm(index);
      require_zero(sender.execute({}), "a send");
      require_zero(next_completion(await_event()).status, "a receive");
      require(eventually([&] { return eventfds_of(sender.pid()) > before; }), "lending");
    }
    // The sender has the descriptor a moment before its background thread has recorded it.
    require(eventually([&] { return other_threads_sleep(sender.pid()); }), "lending");
  }

  ~Sleeper() { links.clear(); }

  std::vector<Owned<ibv_cq>> cqs;
};

TEST(WakeUp, IsOneEventForEachArmingAndLeavesTheBackgroundThreadAsleep) {
  constexpr uint64_t kRounds = 200;
  Peer sender;
  Sleeper self;
  self.lend_channel(sender);
  const uint64_t before = switches_of_other_threads(getpid());
  for (uint64_t round = 0; round < kRounds; ++round) {
    self.receive({});
    self.arm();
    ASSERT_FALSE(readable(self.channel->fd, {}));
    sender.launch([](Endpoint& e) { EXPECT_EQ(e.execute({}), IBV_WC_SUCCESS); });
    ASSERT_EQ(self.await_event(), self.cq.get());
    sender.result();
    ASSERT_EQ(sender.execute({.length = 1000}), IBV_WC_SUCCESS);
    ASSERT_FALSE(readable(self.channel->fd, {}));
    for (int i = 0; i < 2; ++i) ASSERT_EQ(self.next(), done(0));
  }
  // It may still have been finishing the loan, and a sanitizer has a thread of its own.
  EXPECT_LT(switches_of_other_threads(getpid()) - before, kRounds / 2);
}

TEST(WakeUp, ComesForEachOfAHundredCqsOnOneChannel) {
  constexpr size_t kCqs = 100;
  Peer sender;
  Sleeper self;
  self.lend_channel(sender);
  std::vector<size_t> order;
  while (order.size() < kCqs) {
    order.push_back(self.add_cq());
    join(sender, self, sender.add_qp(), order.back());
  }
  std::mt19937 random = seeded_random();
  for (int round = 0; round < 4; ++round) {
    for (const size_t qp : order) self.arm(qp);
    std::ranges::shuffle(order, random);
    std::set<ibv_cq*> woken;
    for (size_t sent = 0; sent < kCqs;) {
      const size_t batch = round % 2 == 0 ? kCqs : 5;
      for (size_t i = 0; i < batch; ++i)
        ASSERT_EQ(sender.execute({.qp = order[sent++]}), IBV_WC_SUCCESS);
      for (size_t i = 0; i < batch; ++i) {
        ibv_cq* cq = self.await_event();
        ASSERT_TRUE(woken.insert(cq).second) << "a second event for one arming";
        ibv_wc wc{};
        ASSERT_EQ(ibv_poll_cq(cq, 1, &wc), 1);
      }
    }
    EXPECT_FALSE(readable(self.channel->fd, kGlance));
  }
}

TEST(WakeUp, OfADestroyedCqLeavesItsChannelUnreadableAndOthersEventsInIt) {
  Peer sender;
  Sleeper self;
  self.lend_channel(sender);
  for (const bool with_another : {false, true}) {
    const size_t qp = self.add_cq();
    const size_t from = sender.add_qp();
    join(sender, self, from, qp);
    self.arm(qp);
    ASSERT_EQ(sender.execute({.qp = from}), IBV_WC_SUCCESS);
    ASSERT_TRUE(readable(self.channel->fd, kDeadline));
    if (with_another) {
      self.arm();
      ASSERT_EQ(sender.execute({}), IBV_WC_SUCCESS);
    }
    self.destroy_last_cq();
    if (with_another) {
      EXPECT_EQ(self.await_event(), self.cq.get());
    }
    EXPECT_FALSE(readable(self.channel->fd, kGlance));
  }
}

class InterruptedWakeUp : public testing::Test {
 protected:
  void SetUp() override {
    if (!may_trace()) GTEST_SKIP() << "ptrace is not allowed";
  }

  // Waking is the last part of a send.
  static void late_in_a_send(uint32_t trials, const std::function<uint32_t(uint32_t)>& trial) {
    uint32_t skipped = 0;
    at_many_instructions(trials, [&](uint32_t steps) {
      const uint32_t taken = trial(skipped + steps);
      if (skipped == 0) skipped = taken / 2;
      return taken - std::min(taken, skipped);
    });
  }

  // A sleeper's loop: it polls only after an event, and arms before it polls.
  static void await_message_from(const Sleeper& self, size_t qp) {
    for (int events = 0; events < 10; ++events) {
      ASSERT_EQ(self.await_event(), self.cq.get());
      ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
      bool found = false;
      for (ibv_wc wc{}; ibv_poll_cq(self.cq, 1, &wc) == 1;)
        found |= wc.status == IBV_WC_SUCCESS && wc.qp_num == self.qp(qp)->qp_num;
      if (found) return;
    }
    FAIL() << "events without the message";
  }
};

TEST_F(InterruptedWakeUp, ByAStopLetsAnotherSenderWakeTheSleeper) {
  ControlledPeer stopped;
  Peer other;
  Sleeper self;
  self.lend_channel(stopped);
  self.lend_channel(other, self.add_qp());
  for (int i = 0; i < kSendsUntilHot; ++i) {
    self.receive({});
    ASSERT_EQ(stopped.execute({}), IBV_WC_SUCCESS);
    ASSERT_EQ(self.next(), done(0));
  }
  late_in_a_send(30, [&](uint32_t steps) {
    self.receive({.qp = 1});
    self.arm();
    const uint32_t taken = stopped.post_and_stop({}, steps);
    EXPECT_EQ(other.execute({}), IBV_WC_SUCCESS);
    await_message_from(self, 1);
    stopped.resume();
    EXPECT_EQ(stopped.result<ibv_wc_status>(), IBV_WC_SUCCESS);
    // The next arming works too, whatever the late signal has done.
    self.receive({});
    EXPECT_EQ(stopped.execute({}), IBV_WC_SUCCESS);
    await_message_from(self, 0);
    for (int i = 0; i < 10 && self.take_event(); ++i) continue;
    return taken;
  });
}

TEST_F(InterruptedWakeUp, ByDeathLetsAnotherSenderWakeTheSleeper) {
  constexpr uint32_t kTrials = 20;
  std::vector<std::optional<ControlledPeer>> doomed(rounds(kTrials) + 1);
  for (auto& sender : doomed) sender.emplace();
  Peer other;
  Sleeper self;
  self.lend_channel(other);
  late_in_a_send(kTrials, [&](uint32_t steps) {
    ControlledPeer& sender = *doomed.back();
    const size_t qp = self.add_qp();
    self.lend_channel(sender, qp);
    self.receive({.qp = qp});
    self.arm();
    const uint32_t taken = sender.post_and_stop({}, steps);
    sender.kill();
    EXPECT_EQ(other.execute({}), IBV_WC_SUCCESS);
    await_message_from(self, 0);
    doomed.pop_back();
    self.links.pop_back();
    // An event with nothing behind it may be due. It would upset the next loan.
    self.receive({});
    EXPECT_EQ(other.execute({}), IBV_WC_SUCCESS);
    for (int i = 0; i < 10 && readable(self.channel->fd, kGlance); ++i) self.take_event();
    EXPECT_EQ(self.next(), done(0));
    return taken;
  });
}

TEST_F(InterruptedWakeUp, RaisesNoEventForACqThatHasBeenDestroyed) {
  ControlledPeer stopped({.timeout = 6, .retry_cnt = 1});
  Peer other;
  Sleeper self;
  self.lend_channel(other);
  self.lend_channel(stopped, self.add_qp());
  late_in_a_send(12, [&](uint32_t steps) {
    const size_t qp = self.add_cq();
    stopped([](Endpoint& e) { require_zero(set_state(e.qp(), IBV_QPS_RESET), "resetting"); });
    join(stopped, self, 0, qp);
    for (int i = 0; i < 2; ++i) {
      self.receive({.qp = qp});
      require_zero(stopped.execute({}), "a send");
    }
    self.arm(qp);
    const uint32_t taken = stopped.post_and_stop({}, steps);
    self.destroy_last_cq();
    EXPECT_FALSE(readable(self.channel->fd, {}));
    self.arm();
    stopped.resume();
    stopped.result<ibv_wc_status>();
    // A late signal may pass for an event of the living CQ, with nothing behind it.
    const ibv_cq* late = self.take_event();
    EXPECT_TRUE(late == nullptr || late == self.cq);
    if (late) require_zero(ibv_req_notify_cq(self.cq, 0), "ibv_req_notify_cq");
    EXPECT_EQ(other.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(self.await_event(), self.cq.get());
    EXPECT_EQ(self.next(), done(0));
    return taken;
  });
}

TEST(ABorrowedEventfd, IsClosedWhenItsChannelIsDestroyed) {
  Peer sender;
  const Endpoint keeps_the_device_open;
  const size_t before = eventfds_of(sender.pid());
  for (int round = 0; round < 3; ++round) {
    sender([](Endpoint& e) { require_zero(set_state(e.qp(), IBV_QPS_RESET), "resetting"); });
    Sleeper().lend_channel(sender);
    ASSERT_TRUE(eventually([&] { return eventfds_of(sender.pid()) == before; }));
  }
}

TEST(ABorrowedEventfd, IsClosedWhenItsOwnerDies) {
  auto [sleeper, self] = Pair();
  const size_t before = eventfds_of(getpid());
  sleeper.receive({});
  ASSERT_EQ(sleeper([](Endpoint& e) { return ibv_req_notify_cq(e.cq, 0); }), 0);
  ASSERT_EQ(self.execute({}), IBV_WC_SUCCESS);
  ASSERT_TRUE(eventually([&] { return eventfds_of(getpid()) > before; }));
  sleeper.kill();
  EXPECT_TRUE(eventually([&] { return eventfds_of(getpid()) == before; }));
}

}  // namespace
}  // namespace hv::test
