// Device memory.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

Owned<ibv_dm> allocate_device_memory(ibv_context* context, size_t length) {
  ibv_alloc_dm_attr attr{.length = length};
  return own(ibv_alloc_dm(context, &attr), "ibv_alloc_dm");
}

TEST(DeviceMemory, IsReachedByOffsetsFromBothSides) {
  auto [peer, self] = Pair();
  const auto dm = allocate_device_memory(self.context, 4 * kPage);
  const auto mr =
      own(ibv_reg_dm_mr(self.pd, dm, kPage, 2 * kPage, kFullAccess | IBV_ACCESS_ZERO_BASED));
  EXPECT_EQ(ibv_free_dm(dm), EBUSY);

  peer.fill(0, kPage, 1);
  peer([rkey = mr->rkey](Endpoint& e) { e.aim_at({.rkey = rkey}); });
  EXPECT_EQ(peer.execute({.op = kWrite, .length = kPage, .remote_offset = 16}), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_memcpy_from_dm(self.buffer.data(), dm, kPage + 16, kPage), 0);
  EXPECT_TRUE(holds(self.buffer.part(0, kPage), 1));

  fill(self.buffer.part(0, 64), 2);
  ASSERT_EQ(ibv_memcpy_to_dm(dm, kPage + 8, self.buffer.data(), 64), 0);
  ASSERT_EQ(self.try_post({.op = kWrite}, {{8, 64, mr->lkey}}), 0);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(peer.holds(0, 64, 2));
}

TEST(DeviceMemory, HasBoundsAndRunsOut) {
  const Endpoint self;
  ibv_device_attr_ex device{};
  ASSERT_EQ(ibv_query_device_ex(self.context, nullptr, &device), 0);
  auto dm = allocate_device_memory(self.context, 64);
  EXPECT_EQ(ibv_memcpy_to_dm(dm, 60, self.buffer.data(), 8), EFAULT);
  EXPECT_EQ(ibv_memcpy_from_dm(self.buffer.data(), dm, UINT64_MAX - 3, 8), EFAULT);
  EXPECT_EQ(ibv_memcpy_to_dm(dm, 2, self.buffer.data(), 4), EINVAL);
  EXPECT_EQ(refusal(ibv_reg_dm_mr(self.pd, dm, 0, 64, IBV_ACCESS_LOCAL_WRITE)), EINVAL);
  EXPECT_EQ(refusal(ibv_reg_dm_mr(self.pd, dm, 4, 64, IBV_ACCESS_ZERO_BASED)), EFAULT);

  ibv_alloc_dm_attr all{.length = device.max_dm_size};
  EXPECT_EQ(refusal(ibv_alloc_dm(self.context, &all)), ENOMEM);
  dm.reset();
  EXPECT_EQ(refusal(ibv_alloc_dm(self.context, &all)), 0);
}

}  // namespace
}  // namespace hv::test
