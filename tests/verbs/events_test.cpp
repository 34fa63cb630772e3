// Completion channels and asynchronous events, as programs that sleep on descriptors use them.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <atomic>
#include <csignal>

#include "support/peer.hpp"

namespace hv::test {
namespace {

void arm(const Endpoint& self, bool solicited_only = false) {
  require_zero(ibv_req_notify_cq(self.cq, solicited_only), "ibv_req_notify_cq");
}

// The errno of ibv_get_cq_event, or 0 after acknowledging the event.
int take_event(const Endpoint& self) {
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  if (ibv_get_cq_event(self.channel, &cq, &context) != 0) return errno;
  EXPECT_EQ(cq, self.cq.get());
  EXPECT_EQ(context, &self);
  ibv_ack_cq_events(cq, 1);
  return 0;
}

bool notified(const Endpoint& self) {
  return readable(self.channel->fd, kDeadline) && take_event(self) == 0;
}

bool silent(const Endpoint& self) { return !readable(self.channel->fd, kGlance); }

void deliver(Peer& peer, const Endpoint& self, unsigned flags = 0) {
  self.receive({});
  EXPECT_EQ(peer.execute({.flags = IBV_SEND_SIGNALED | flags}), IBV_WC_SUCCESS);
}

TEST(Channel, OneArmingGivesOneEventForALaterCompletion) {
  auto [peer, self] = Pair();
  deliver(peer, self);
  EXPECT_TRUE(silent(self));
  EXPECT_EQ(self.next(), done(0));
  arm(self);
  arm(self);
  EXPECT_TRUE(silent(self));
  deliver(peer, self);
  deliver(peer, self);
  EXPECT_TRUE(notified(self));
  EXPECT_TRUE(silent(self));
}

TEST(Channel, OnlyASignaledSendNotifies) {
  auto [peer, self] = Pair();
  arm(self);
  self.post({.op = IBV_WR_RDMA_WRITE, .flags = 0});
  EXPECT_TRUE(silent(self));
  self.post({.op = IBV_WR_RDMA_WRITE});
  EXPECT_TRUE(notified(self));
}

TEST(Channel, SolicitedOnlyWaitsForTheFlagOrAnError) {
  auto [peer, self] = Pair();
  arm(self, true);
  deliver(peer, self);
  self.post({.op = IBV_WR_RDMA_WRITE, .flags = IBV_SEND_SIGNALED | IBV_SEND_SOLICITED});
  EXPECT_TRUE(silent(self));
  deliver(peer, self, IBV_SEND_SOLICITED);
  EXPECT_TRUE(notified(self));

  arm(self, true);
  self.post({.lkey = 0});
  EXPECT_TRUE(notified(self));
}

TEST(Channel, ArmingForAnyCompletionOutranksSolicitedOnly) {
  auto [peer, self] = Pair();
  for (const bool solicited_first : {true, false}) {
    arm(self, solicited_first);
    arm(self, !solicited_first);
    deliver(peer, self);
    EXPECT_TRUE(notified(self));
  }
}

TEST(Channel, ASleepingTargetLearnsOfItsFlushedReceives) {
  auto [peer, self] = Pair();
  self.receive({.id = 1});
  arm(self);
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_WRITE, .rkey = 0}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(notified(self));
  EXPECT_EQ(self.next(), flushed(1));
}

TEST(Channel, ASleepingRequesterLearnsThatItsWaitingSendWent) {
  auto [peer, self] = Pair();
  arm(self);
  self.post({.id = 1});
  EXPECT_TRUE(silent(self));
  peer.receive({});
  EXPECT_TRUE(notified(self));
  EXPECT_EQ(self.next(), done(1));
}

// The wakings of several processes are spaced out, and must still come.
TEST(Channel, SleepingRequestersFollowAnSrqThatIsPostedOneByOne) {
  constexpr uint32_t kSends = 100;
  std::array senders{Peer({.send_depth = kSends}), Peer({.send_depth = kSends})};
  Endpoint self({.srq_depth = 1});
  join(self, senders[0]);
  join(self, senders[1], self.add_qp());
  for (Peer& sender : senders) {
    sender([](Endpoint& e) {
      arm(e);
      for (uint32_t i = 1; i < kSends; ++i) e.post({.flags = 0});
      e.post({.id = 1});
    });
  }
  for (uint32_t i = 0; i < 2 * kSends; ++i) {
    self.receive({.id = i});
    ASSERT_EQ(self.next(), done(i));
  }
  for (Peer& sender : senders) {
    EXPECT_TRUE(sender([](Endpoint& e) { return notified(e); }));
    EXPECT_EQ(sender.next(), done(1));
  }
}

TEST(Channel, NoWakeUpIsLostBetweenArmingAndPolling) {
  constexpr int kRounds = 2000;
  const auto play = [](Endpoint& e, bool serve) {
    const auto await_receive = [&] {
      ibv_wc completion{};
      for (int wakes = 0; wakes < kRounds; ++wakes) {
        arm(e);
        if (ibv_poll_cq(e.cq, 1, &completion) == 1) return completion == done(0);
        if (!notified(e)) break;
      }
      return false;
    };
    for (int round = 0; round < kRounds; ++round) {
      e.receive({});
      if (serve) e.post({.flags = IBV_SEND_INLINE});
      ASSERT_TRUE(await_receive()) << "round " << round;
      if (!serve) e.post({.flags = IBV_SEND_INLINE});
    }
  };
  auto [peer, self] = Pair({.send_depth = kRounds});
  peer.launch([=](Endpoint& e) { play(e, false); });
  play(self, true);
  peer.result();
}

TEST(Channel, DestroyingACqWithdrawsItsUnreadEvent) {
  auto [peer, self] = Pair();
  arm(self);
  deliver(peer, self);
  ASSERT_TRUE(readable(self.channel->fd, kDeadline));
  self.links.clear();
  self.cq.reset();
  EXPECT_TRUE(silent(self));
}

// `destroy` must not return before `acknowledge` is called.
template <class Destroyer, class Acknowledger>
void expect_wait_for_acknowledgement(Destroyer destroy, Acknowledger acknowledge) {
  std::atomic<bool> destroyed = false;
  std::thread destroyer([&] {
    destroy();
    destroyed = true;
  });
  std::this_thread::sleep_for(kGlance);
  EXPECT_FALSE(destroyed);
  if (!destroyed) acknowledge();
  destroyer.join();
}

TEST(Channel, DestroyingACqWaitsForAcknowledgementsUnlessItIsBusy) {
  Pair pair;
  Endpoint& self = pair.self;
  arm(self);
  deliver(pair.peer, self);
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(self.channel, &cq, &context), 0);
  ASSERT_EQ(ibv_destroy_cq(cq), EBUSY);
  self.links.clear();
  expect_wait_for_acknowledgement([&] { self.cq.reset(); }, [&] { ibv_ack_cq_events(cq, 1); });
}

TEST(Descriptors, NonBlockingReadsGiveEagain) {
  const Endpoint self;
  ASSERT_EQ(fcntl(self.channel->fd, F_SETFL, O_NONBLOCK), 0);
  ASSERT_EQ(fcntl(self.context->async_fd, F_SETFL, O_NONBLOCK), 0);
  EXPECT_EQ(take_event(self), EAGAIN);
  ibv_async_event event{};
  EXPECT_EQ(ibv_get_async_event(self.context, &event), -1);
  EXPECT_EQ(errno, EAGAIN);
}

TEST(Descriptors, ASignalInterruptsABlockedWait) {
  const Endpoint self;
  struct sigaction action {};
  action.sa_handler = [](int) {};
  ASSERT_EQ(sigaction(SIGUSR1, &action, nullptr), 0);
  std::atomic<int> error = 0;
  std::thread waiter([&] { error = take_event(self); });
  EXPECT_TRUE(eventually([&] {
    pthread_kill(waiter.native_handle(), SIGUSR1);
    return error != 0;
  }));
  waiter.join();
  EXPECT_EQ(error, EINTR);
}

TEST(Descriptors, ABlockedWaitCanBeCancelled) {
  auto [peer, self] = Pair();
  pthread_t waiter{};
  const auto wait = [](void* channel) -> void* {
    static ibv_cq* cq = nullptr;
    static void* context = nullptr;
    ibv_get_cq_event(static_cast<ibv_comp_channel*>(channel), &cq, &context);
    return nullptr;
  };
  ASSERT_EQ(pthread_create(&waiter, nullptr, wait, self.channel), 0);
  std::this_thread::sleep_for(kGlance);
  ASSERT_EQ(pthread_cancel(waiter), 0);
  void* result = nullptr;
  ASSERT_EQ(pthread_join(waiter, &result), 0);
  EXPECT_EQ(result, PTHREAD_CANCELED);
  arm(self);
  deliver(peer, self);
  EXPECT_TRUE(notified(self));
}

TEST(AsyncEvents, AnSrqReportsItsLimitOnce) {
  auto [peer, self] = Pair({}, {.srq_depth = 8});
  for (int i = 0; i < 4; ++i) self.receive({});
  ibv_srq_attr attributes{.srq_limit = 9};
  EXPECT_EQ(ibv_modify_srq(self.srq, &attributes, IBV_SRQ_LIMIT), EINVAL);
  attributes.srq_limit = 3;
  ASSERT_EQ(ibv_modify_srq(self.srq, &attributes, IBV_SRQ_LIMIT), 0);
  ASSERT_EQ(ibv_query_srq(self.srq, &attributes), 0);
  EXPECT_EQ(attributes.srq_limit, 3U);
  EXPECT_EQ(attributes.max_wr, 8U);

  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  const ibv_async_event event = next_event(self.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_SRQ_LIMIT_REACHED);
  EXPECT_EQ(event.element.srq, self.srq.get());

  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  ASSERT_EQ(ibv_query_srq(self.srq, &attributes), 0);
  EXPECT_EQ(attributes.srq_limit, 0U);
}

TEST(AsyncEvents, AnSrqsQpReportsItsLastWqeInItsOwnContext) {
  auto [peer, self] = Pair({.srq_depth = 4});
  const Endpoint bystander;
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  const ibv_async_event event = next_event(self.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_EQ(event.element.qp, self.qp());
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  EXPECT_FALSE(readable(bystander.context->async_fd, kGlance));
}

TEST(AsyncEvents, TheLastWqeFollowsTheErrorThatAPeerCaused) {
  auto [peer, self] = Pair({.srq_depth = 4});
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .rkey = 0}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(peer.next_event(), IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(peer.next_event(), IBV_EVENT_QP_LAST_WQE_REACHED);
}

TEST(AsyncEvents, DestroyingAQpWithdrawsUnreadEventsAndWaitsForReadOnes) {
  Endpoint self({.srq_depth = 4});
  self.add_qp();
  for (const size_t index : {0, 1}) {
    self.connect(self.card(index), index);
    ASSERT_EQ(set_state(self.qp(index), IBV_QPS_ERR), 0);
  }
  self.links[0].qp.reset();
  ibv_async_event event{};
  ASSERT_EQ(ibv_get_async_event(self.context, &event), 0);
  EXPECT_EQ(event.element.qp, self.qp(1));
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  expect_wait_for_acknowledgement([&] { self.links.clear(); },
                                  [&] { ibv_ack_async_event(&event); });
}

}  // namespace
}  // namespace hv::test
