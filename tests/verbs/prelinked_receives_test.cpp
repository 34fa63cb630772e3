// Another process may follow a receive queue's links at any moment, and an SRQ's free list stays
// whole while entries come back out of order.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "support/peer.hpp"

namespace hv::test {
namespace {

int take_free_entries(const Endpoint& self) {
  int taken = 0;
  while (taken < 1000 && self.try_receive({}) == 0) ++taken;
  return taken;
}

// The sender always has requests waiting, so it takes each receive as soon as it is published.
void race_posting_against_a_sender(const Options& options) {
  constexpr uint64_t kMessages = 3000;
  constexpr uint64_t kWindow = 3;
  auto [peer, self] = Pair({}, options);
  peer.launch([](Endpoint& e) {
    for (uint64_t n = 0; n < kMessages + 8; ++n) {
      if (n >= 8) {
        ASSERT_EQ(e.next(), done(n - 8));
      }
      e.buffer.word(0) = n;
      if (n < kMessages) e.post({.id = n, .flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE});
    }
  });
  for (uint64_t n = 0; n < kMessages + kWindow; ++n) {
    const uint64_t offset = n % kWindow * 64;
    if (n >= kWindow) {
      ASSERT_EQ(self.next(), done(n - kWindow));
      ASSERT_EQ(self.buffer.word(offset), n - kWindow);
    }
    if (n < kMessages) self.receive({.id = n, .length = 64, .offset = offset});
  }
  peer.result();
}

TEST(PrelinkedReceives, ASenderFollowsAReceiveQueueWhileItIsPosted) {
  race_posting_against_a_sender({.recv_depth = 3, .min_rnr_timer = 1});
}

TEST(PrelinkedReceives, ASenderFollowsAnSrqWhileItIsPosted) {
  race_posting_against_a_sender({.srq_depth = 3, .min_rnr_timer = 1});
}

TEST(PrelinkedReceives, AReceiveQueueHoldsExactlyItsDepth) {
  auto [peer, self] = Pair({.recv_depth = 5});
  EXPECT_EQ(take_free_entries(self), 5);
  EXPECT_EQ(self.try_receive({}), ENOMEM);
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(take_free_entries(self), 1);
}

TEST(PrelinkedReceives, AnSrqHoldsExactlyItsDepth) {
  auto [peer, self] = Pair({.srq_depth = 5});
  EXPECT_EQ(take_free_entries(self), 5);
  EXPECT_EQ(self.try_receive({}), ENOMEM);
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(take_free_entries(self), 1);
}

TEST(PrelinkedReceives, AChainStopsAtTheFirstReceiveWithoutRoom) {
  auto [peer, self] = Pair({.recv_depth = 2});
  ibv_sge sge = self.sge(0, 8);
  std::array<ibv_recv_wr, 3> chain{};
  chain = {{{0, &chain[1], &sge, 1}, {1, &chain[2], &sge, 1}, {2, nullptr, &sge, 1}}};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_recv(self.qp(), chain.data(), &bad), ENOMEM);
  EXPECT_EQ(bad, &chain[2]);
  for (uint64_t id = 0; id < 2; ++id) {
    EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(self.next(), done(id));
  }
}

TEST(PrelinkedReceives, ReceivesPostedInInitAreUsedOnceConnected) {
  Peer peer;
  Endpoint self;
  self.connect({}, 0, IBV_QPS_INIT);
  self.receive({.id = 4});
  join(peer, self);
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(4));
}

TEST(PrelinkedReceives, SrqEntriesComeBackInAnyOrder) {
  constexpr uint32_t kDepth = 7;
  auto [peer, self] = Pair({}, {.srq_depth = kDepth});
  // Two QPs complete on different CQs, so the order of polling decides which entry is freed first.
  self.separate_cq = own(ibv_create_cq(self.context, 16, nullptr, nullptr, 0));
  join(peer, self, peer.add_qp(), self.add_qp());
  const std::array<ibv_cq*, 2> cqs{self.cq, self.separate_cq};

  std::mt19937 random(1);
  for (uint64_t id = 0; id < kDepth; ++id) self.receive({.id = id, .length = 8, .offset = 8 * id});
  for (uint64_t round = 1; round <= 100; ++round) {
    std::vector<size_t> qps(1 + random() % kDepth);
    peer([=](Endpoint& e) { e.buffer.word(0) = round; });
    for (size_t& qp : qps) {
      qp = random() % 2;
      ASSERT_EQ(peer.execute({.qp = qp}), IBV_WC_SUCCESS);
    }
    std::shuffle(qps.begin(), qps.end(), random);
    std::set<uint64_t> used;
    for (const size_t qp : qps) {
      const uint64_t id = next_completion(cqs[qp]).wr_id;
      ASSERT_TRUE(used.insert(id).second);
      ASSERT_EQ(self.buffer.word(8 * id), round);
      self.receive({.id = id, .length = 8, .offset = 8 * id});
    }
    ASSERT_EQ(self.try_receive({}), ENOMEM);
  }
}

TEST(PrelinkedReceives, AQpInErrorLeavesTheSrqToTheOthers) {
  auto [peer, self] = Pair({}, {.srq_depth = 4});
  join(peer, self, peer.add_qp(), self.add_qp());
  self.receive({.id = 1});
  ASSERT_EQ(set_state(self.qp(0), IBV_QPS_ERR), 0);
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_EQ(peer.execute({.qp = 1}), IBV_WC_SUCCESS);
  const ibv_wc completion = self.next();
  EXPECT_EQ(completion, done(1));
  EXPECT_EQ(completion.qp_num, self.qp(1)->qp_num);
}

}  // namespace
}  // namespace hv::test
