// Changing the depth of an SRQ.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

int resize_srq(ibv_srq* srq, uint32_t depth) {
  ibv_srq_attr attr{.max_wr = depth};
  return ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR);
}

TEST(SrqResize, GivesExactlyTheNewDepthAndKeepsTheOrder) {
  auto [peer, self] = Pair({}, {.srq_depth = 4});
  uint64_t posted = 0;
  uint64_t polled = 0;
  for (const uint32_t depth : {4U, 9U, 3U, 7U, 200U, 2U}) {
    ASSERT_EQ(resize_srq(self.srq, depth), 0);
    ibv_srq_attr attr{};
    ASSERT_EQ(ibv_query_srq(self.srq, &attr), 0);
    EXPECT_EQ(attr.max_wr, depth);
    while (posted - polled < depth) self.receive({.id = posted++});
    EXPECT_EQ(self.try_receive({}), ENOMEM);
    EXPECT_EQ(resize_srq(self.srq, depth - 1), EINVAL);
    while (posted - polled > 2) {
      ASSERT_EQ(peer.execute({}), IBV_WC_SUCCESS);
      ASSERT_EQ(self.next(), done(polled++));
    }
  }
  EXPECT_EQ(resize_srq(self.srq, limits_of(self.context).max_srq_wr + 1), EINVAL);
}

TEST(SrqResize, LosesNothingOfAStreamOfMessages) {
  constexpr uint32_t kStreamed = 400;
  constexpr uint32_t kAhead = 8;
  auto [peer, self] = Pair({.mtu = IBV_MTU_256}, {.srq_depth = kAhead, .mtu = IBV_MTU_256});
  for (uint32_t id = 0; id < kAhead; ++id) self.receive({.id = id, .offset = id * kPage});
  peer.launch([](Endpoint& e) {
    for (uint32_t id = 0; id < kStreamed; ++id) {
      fill(e.buffer.part(0, 1000), id + 1);
      ASSERT_EQ(e.execute({.length = 1000}), IBV_WC_SUCCESS);
    }
  });
  for (uint32_t id = 0; id < kStreamed; ++id) {
    ASSERT_EQ(resize_srq(self.srq, kAhead + id % 2 * id), 0);
    ASSERT_EQ(self.next(), done(id));
    ASSERT_TRUE(holds(self.buffer.part(id % kAhead * kPage, 1000), id + 1));
    self.receive({.id = id + kAhead, .offset = id % kAhead * kPage});
  }
  peer.result();
}

}  // namespace
}  // namespace hv::test
