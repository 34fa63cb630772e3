// A request with nothing ahead of it goes out inside ibv_post_send, and never passes another.
#include <gtest/gtest.h>

#include <csignal>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr unsigned kInline = IBV_SEND_SIGNALED | IBV_SEND_INLINE;

// A first message may need the target's help to set the connection up.
void warm_up(Peer& peer, const Endpoint& self) {
  peer.receive({});
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
}

TEST(DirectPush, AReadHasItsDataWhenThePostReturns) {
  if (on_the_wire()) GTEST_SKIP() << "needs shared memory";
  auto [peer, self] = Pair();
  warm_up(peer, self);
  for (uint32_t seed = 1; seed <= 20; ++seed) {
    peer.fill(0, 100, seed);
    self.post({.op = IBV_WR_RDMA_READ, .id = seed, .length = 100});
    ASSERT_TRUE(holds(self.buffer.part(0, 100), seed));
    ASSERT_EQ(self.next(), done(seed));
  }
}

TEST(DirectPush, AnInlineSendNeedsNoOtherThreadOfTheSender) {
  auto [peer, self] = Pair();
  warm_up(peer, self);
  self.receive({});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(0));

  self.receive({.id = 1});
  peer.launch([](Endpoint& e) {
    fill(e.buffer.part(0, 48), 5);
    e.post({.length = 48, .flags = kInline});
    raise(SIGKILL);
  });
  peer.await_kill();
  EXPECT_EQ(self.next(), done(1));
  EXPECT_TRUE(holds(self.buffer.part(0, 48), 5));
}

TEST(DirectPush, APushedRequestStillHoldsItsSlot) {
  auto [peer, self] = Pair({.send_depth = 2});
  peer.receive({});
  self.post({.id = 1, .flags = kInline});
  self.post({.op = IBV_WR_RDMA_READ, .id = 2});
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_EQ(self.try_post({.op = IBV_WR_RDMA_READ}), ENOMEM);
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(self.try_post({.op = IBV_WR_RDMA_READ}), 0);
}

TEST(DirectPush, NothingPassesASendThatWaitsForAReceive) {
  auto [peer, self] = Pair();
  fill(self.buffer.part(0, 8), 1);
  peer.fill(2 * kPage, 8, 2);
  self.post({.id = 1});
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 2, .remote_offset = kPage, .flags = kInline});
  self.post({.op = IBV_WR_RDMA_READ, .id = 3, .offset = kPage, .remote_offset = 2 * kPage});
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_TRUE(peer.holds(kPage, 8, 0));
  EXPECT_TRUE(holds(self.buffer.part(kPage, 8), 0));
  attributes_of(self.qp());  // Its lock shows TSan an order that otherwise runs through the peer.

  peer.receive({});
  for (uint64_t id = 1; id <= 3; ++id) EXPECT_EQ(self.next(), done(id));
  EXPECT_TRUE(peer.holds(kPage, 8, 1));
  EXPECT_TRUE(holds(self.buffer.part(kPage, 8), 2));
}

TEST(DirectPush, ANewSendDoesNotTakeTheReceiveThatAnOlderOneWaitsFor) {
  auto [peer, self] = Pair();
  self.post({.op = IBV_WR_SEND_WITH_IMM, .id = 1, .length = 200});
  peer.receive({.id = 1});
  self.post({.id = 2, .flags = kInline});
  peer.receive({.id = 2});
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(self.next(), done(2));
  EXPECT_EQ(peer.next().byte_len, 200U);
  EXPECT_EQ(peer.next().byte_len, 8U);
}

TEST(DirectPush, AWaitingQueueDoesNotHoldUpAnother) {
  auto [peer, self] = Pair();
  join(peer, self, peer.add_qp(), self.add_qp());
  self.post({.id = 1});
  self.post({.op = IBV_WR_RDMA_READ, .id = 2, .qp = 1});
  EXPECT_EQ(self.next(), done(2));
}

TEST(DirectPush, AQueuedRequestGoesOutWhileTheSenderMakesNoCall) {
  auto [peer, self] = Pair();
  self.post({.id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  peer.receive({.id = 7});
  EXPECT_EQ(peer.next(), done(7));
}

}  // namespace
}  // namespace hv::test
