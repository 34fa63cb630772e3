// A send slot is freed only when a completion for that request, or a later one, is polled.
#include <gtest/gtest.h>

#include <array>

#include "support/peer.hpp"

namespace hv::test {
namespace {

Request silent(uint64_t id) { return {.op = IBV_WR_RDMA_WRITE, .id = id, .flags = 0}; }
Request signaled(uint64_t id) { return {.op = IBV_WR_RDMA_WRITE, .id = id}; }

// Uses up the send queue, and returns how many slots it had.
int take_free_slots(const Endpoint& self) {
  int taken = 0;
  while (taken < 1000 && self.try_post(silent(0)) == 0) ++taken;
  return taken;
}

TEST(SelectiveSignaling, AQueueOfUnsignaledRequestsStaysFull) {
  auto [peer, self] = Pair({.send_depth = 5});
  fill(self.buffer.part(0, 8), 1);
  EXPECT_EQ(take_free_slots(self), 5);
  EXPECT_TRUE(
      peer([](Endpoint& e) { return eventually([&] { return holds(e.buffer.part(0, 8), 1); }); }));
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_EQ(self.try_post(signaled(1)), ENOMEM);
}

TEST(SelectiveSignaling, ACompletionFreesNothingUntilItIsPolled) {
  auto [peer, self] = Pair({.send_depth = 1});
  ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
  self.post(signaled(1));
  ASSERT_TRUE(readable(self.channel->fd, kDeadline));
  EXPECT_EQ(self.try_post(signaled(2)), ENOMEM);
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(self.try_post(signaled(2)), 0);
}

TEST(SelectiveSignaling, ACompletionFreesTheSlotsUpToItsOwnAndNoLater) {
  auto [peer, self] = Pair({.send_depth = 7});
  for (uint64_t id = 0; id < 7; ++id) self.post(id == 2 || id == 4 ? signaled(id) : silent(id));
  EXPECT_EQ(self.next(), done(2));
  EXPECT_EQ(take_free_slots(self), 3);
  EXPECT_EQ(self.next(), done(4));
  EXPECT_EQ(take_free_slots(self), 2);
}

TEST(SelectiveSignaling, AnotherQueuesCompletionFreesNothing) {
  auto [peer, self] = Pair({.send_depth = 4});
  join(peer, self, peer.add_qp(), self.add_qp());
  EXPECT_EQ(take_free_slots(self), 4);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .qp = 1}), IBV_WC_SUCCESS);
  EXPECT_EQ(take_free_slots(self), 0);
}

TEST(SelectiveSignaling, OneSignalPerQueueDepthKeepsGoing) {
  auto [peer, self] = Pair({.send_depth = 100});
  // Passes the 65,536 requests at which a 16-bit counter would wrap.
  for (uint64_t round = 0; round < 700; ++round) {
    for (int i = 0; i < 99; ++i) self.post(silent(0));
    self.post(signaled(round));
    ASSERT_EQ(self.try_post(silent(0)), ENOMEM);
    ASSERT_EQ(self.next(), done(round));
  }
}

TEST(SelectiveSignaling, SignalAllOverridesTheFlag) {
  auto [peer, self] = Pair({.signal_all = true});
  for (uint64_t id = 0; id < 3; ++id) self.post(silent(id));
  for (uint64_t id = 0; id < 3; ++id) EXPECT_EQ(self.next(), done(id));
}

TEST(SelectiveSignaling, AFailedRequestAndAllLaterOnesComplete) {
  auto [peer, self] = Pair();
  self.post(silent(0));
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 1, .flags = 0, .rkey = ~peer.card().rkey});
  for (uint64_t id = 2; id < 6; ++id) self.post(id == 3 ? signaled(id) : silent(id));
  EXPECT_EQ(self.next(), failed(1, IBV_WC_REM_ACCESS_ERR));
  for (uint64_t id = 2; id < 6; ++id) EXPECT_EQ(self.next(), flushed(id));
  EXPECT_TRUE(stays_empty(self.cq));
}

TEST(SelectiveSignaling, WaitingUnsignaledRequestsAreFlushedInOrder) {
  auto [peer, self] = Pair();
  for (uint64_t id = 0; id < 4; ++id) self.post({.id = id, .flags = 0});
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(self.next(), flushed(id));
}

TEST(SelectiveSignaling, AChainStopsAtTheFirstRequestWithoutASlot) {
  auto [peer, self] = Pair({.send_depth = 3});
  ibv_sge sge = self.sge(0, 8);
  std::array<ibv_send_wr, 5> chain{};
  for (size_t i = 0; i < chain.size(); ++i) {
    chain[i] = self.work_request(signaled(i));
    chain[i].sg_list = &sge;
    chain[i].num_sge = 1;
    if (i > 0) chain[i - 1].next = &chain[i];
  }
  ibv_send_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_send(self.qp(), chain.data(), &bad), ENOMEM);
  EXPECT_EQ(bad, &chain[3]);
  for (uint64_t id = 0; id < 3; ++id) EXPECT_EQ(self.next(), done(id));
  EXPECT_TRUE(stays_empty(self.cq));
}

TEST(SelectiveSignaling, AnInlineBufferNeedsNoKeyAndIsFreeOnReturn) {
  auto [peer, self] = Pair();
  std::array<uint8_t, kInlineBytes> message{};
  const ibv_sge unregistered{address_of(message.data()), kInlineBytes, 0xdeadbeef};
  // With no receive posted both must wait, so the device needs copies of its own.
  for (uint32_t id = 1; id <= 2; ++id) {
    fill(message, id);
    ASSERT_EQ(
        self.try_post({.id = id, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE}, {unregistered}), 0);
  }
  fill(message, 9);
  for (uint32_t id = 1; id <= 2; ++id) {
    peer.receive({.id = id});
    EXPECT_EQ(self.next(), done(id));
    EXPECT_EQ(peer.next(), done(id));
    EXPECT_TRUE(peer.holds(0, kInlineBytes, id));
  }
}

TEST(SelectiveSignaling, ResetFreesEverySlot) {
  auto [peer, self] = Pair({.send_depth = 4});
  EXPECT_EQ(take_free_slots(self), 4);
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
  ASSERT_EQ(peer([](Endpoint& e) { return set_state(e.qp(), IBV_QPS_RESET); }), 0);
  join(peer, self);
  EXPECT_EQ(take_free_slots(self), 4);
}

}  // namespace
}  // namespace hv::test
