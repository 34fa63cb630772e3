// A QP may complete its sends and its receives on different CQs.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

TEST(SeparateReceiveCq, EachKindCompletesOnItsOwnCq) {
  auto [peer, self] = Pair({.recv_cq_size = 16});
  self.receive({.id = 1});
  self.receive({.id = 2});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_WRITE_WITH_IMM}), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_EQ(self.next_receive(), done(1));
  EXPECT_EQ(self.next_receive(), done(2));

  self.post({.op = IBV_WR_RDMA_READ, .id = 3});
  EXPECT_TRUE(stays_empty(self.recv_cq()));
  EXPECT_EQ(self.next(), done(3));
}

TEST(SeparateReceiveCq, AFullReceiveCqLeavesRoomForSends) {
  auto [peer, self] = Pair({.cq_size = 2, .recv_cq_size = 2});
  for (uint64_t id = 0; id < 2; ++id) {
    self.receive({.id = id});
    EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  }
  for (int i = 0; i < 5; ++i) EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  for (uint64_t id = 0; id < 2; ++id) EXPECT_EQ(self.next_receive(), done(id));
}

TEST(SeparateReceiveCq, FlushesGoToTheRightCq) {
  auto [peer, self] = Pair({.recv_cq_size = 16});
  self.receive({.id = 1});
  self.post({.id = 2});
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  EXPECT_EQ(self.next_receive(), flushed(1));
  EXPECT_EQ(self.next(), flushed(2));
}

TEST(SeparateReceiveCq, EachIsArmedByItself) {
  auto [peer, self] = Pair({.recv_cq_size = 16});
  ASSERT_EQ(ibv_req_notify_cq(self.recv_cq(), 0), 0);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  EXPECT_FALSE(readable(self.channel->fd, kGlance));

  self.receive({});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(self.channel, &cq, &context), 0);
  EXPECT_EQ(cq, self.recv_cq());
  ibv_ack_cq_events(cq, 1);
}

TEST(SeparateReceiveCq, ASendsEventComesBeforeItsReplys) {
  constexpr int kRounds = 500;
  const auto sleep_on = [](const Endpoint& end) {
    require(readable(end.channel->fd, kDeadline), "an event");
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    require_zero(ibv_get_cq_event(end.channel, &cq, &context), "ibv_get_cq_event");
    ibv_ack_cq_events(cq, 1);
    require_zero(ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    EXPECT_EQ(next_completion(cq), done(0));
    return cq;
  };
  auto [peer, self] = Pair({.recv_cq_size = 16});
  for (ibv_cq* cq : {self.cq.get(), self.recv_cq()}) ASSERT_EQ(ibv_req_notify_cq(cq, 0), 0);
  peer([](Endpoint& end) {
    end.receive({});
    ASSERT_EQ(ibv_req_notify_cq(end.recv_cq(), 0), 0);
  });
  peer.launch([=](Endpoint& end) {
    for (int round = 0; round < kRounds; ++round) {
      sleep_on(end);
      end.receive({});
      // On the wire only some replies have room for the ACK behind them.
      ASSERT_EQ(end.execute({.length = round % 2 == 0 ? 8 : kPage + 8}), IBV_WC_SUCCESS);
    }
  });
  for (int round = 0; round < kRounds; ++round) {
    self.receive({.length = 2 * kPage});
    self.post({});
    ASSERT_EQ(sleep_on(self), self.cq);
    ASSERT_EQ(sleep_on(self), self.recv_cq());
  }
  peer.result();
}

TEST(SeparateReceiveCq, AQpHoldsAndCleansBoth) {
  auto [peer, self] = Pair({.recv_cq_size = 16});
  self.receive({});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  self.post({.op = IBV_WR_RDMA_WRITE});
  ASSERT_EQ(ibv_destroy_cq(self.cq), EBUSY);
  ASSERT_EQ(ibv_destroy_cq(self.recv_cq()), EBUSY);
  self.links.clear();
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_TRUE(stays_empty(self.recv_cq()));
}

TEST(SeparateReceiveCq, ServesAnSrq) {
  auto [peer, self] = Pair({.srq_depth = 4, .recv_cq_size = 16});
  self.receive({.id = 1});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_EQ(self.next_receive(), done(1));
}

}  // namespace
}  // namespace hv::test
