// Completion timestamps.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

uint64_t device_clock(ibv_context* context) {
  ibv_values_ex values{.comp_mask = IBV_VALUES_MASK_RAW_CLOCK};
  require_zero(ibv_query_rt_values_ex(context, &values), "ibv_query_rt_values_ex");
  return values.raw_clock.tv_nsec;
}

TEST(Timestamps, TellWhenACompletionCameAndNotWhenItIsPolled) {
  Peer peer;
  Endpoint self;
  ibv_cq_init_attr_ex attr{.cqe = 8,
                           .wc_flags = IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
                                       IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK};
  ibv_cq_ex* cq = ibv_create_cq_ex(self.context, &attr);
  self.links.clear();
  self.cq = own(ibv_cq_ex_to_cq(cq));
  // Small messages into such a region would otherwise travel in their completions.
  self.mr.reset();
  self.mr = register_memory(self.pd, self.buffer.all(), IBV_ACCESS_LOCAL_WRITE);
  self.add_qp();
  join(peer, self);

  const auto started = std::chrono::system_clock::now() - std::chrono::seconds(1);
  const auto next_stamp = [&] {
    ibv_poll_cq_attr none{};
    require(eventually([&] { return ibv_start_poll(cq, &none) == 0; }), "ibv_start_poll");
    const uint64_t stamp = ibv_wc_read_completion_ts(cq);
    const std::chrono::nanoseconds wall(ibv_wc_read_completion_wallclock_ns(cq));
    ibv_end_poll(cq);
    EXPECT_GT(wall, started.time_since_epoch());
    EXPECT_LE(wall, std::chrono::system_clock::now().time_since_epoch());
    return stamp;
  };

  for (uint32_t round = 1; round <= 4; ++round) {
    ASSERT_EQ(ibv_resize_cq(self.cq, round < 3 ? 8 : 16), 0);
    self.receive({});
    peer.fill(0, 8, round);
    const uint64_t before = device_clock(self.context);
    ASSERT_EQ(peer.execute({}), IBV_WC_SUCCESS);
    // The reply to this read follows the receive's completion on either link.
    ASSERT_EQ(peer.execute({.op = IBV_WR_RDMA_READ, .length = 0}), IBV_WC_SUCCESS);
    const uint64_t after = device_clock(self.context);
    const uint64_t received = next_stamp();
    EXPECT_TRUE(before <= received && received <= after);
    EXPECT_TRUE(holds(self.buffer.part(0, 8), round));

    self.post(kSmallWrite);
    const uint64_t sent = next_stamp();
    EXPECT_TRUE(after <= sent && sent <= device_clock(self.context));
  }
}

}  // namespace
}  // namespace hv::test
