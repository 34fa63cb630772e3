// Registering memory, and what a region's keys allow.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <set>

#include "support/peer.hpp"

// rdma-core 44 has no declarations for these.
extern "C" {
struct ibv_buf;
void* ibv_alloc_buf(ibv_pd* pd, size_t size, ibv_buf** buffer);
ibv_mr* ibv_reg_buf_mr(ibv_pd* pd, ibv_buf* buffer, void* address, size_t length, int access);
void ibv_free_buf(ibv_buf* buffer);
}

namespace hv::test {
namespace {

TEST(Region, DescribesItselfAndHasKeysOfItsOwn) {
  const Endpoint self;
  std::vector<Owned<ibv_mr>> regions;
  std::set<uint32_t> keys;
  for (int i = 0; i < 100; ++i) {
    const ibv_mr& mr = *regions.emplace_back(register_memory(self.pd, self.buffer.part(3, 5000)));
    EXPECT_EQ(mr.addr, self.buffer.data() + 3);
    EXPECT_EQ(mr.length, 5000U);
    EXPECT_EQ(mr.pd, self.pd.get());
    EXPECT_EQ(mr.context, self.context.get());
    keys.insert({mr.lkey, mr.rkey});
  }
  EXPECT_EQ(keys.size(), 200U);
}

TEST(Region, AccessFlagsAreChecked) {
  const Endpoint self;
  const auto attempt = [&](unsigned access) {
    return refusal(ibv_reg_mr(self.pd, self.buffer.data(), kPage, access));
  };
  EXPECT_EQ(attempt(0), 0);
  EXPECT_EQ(attempt(IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(attempt(kFullAccess | IBV_ACCESS_RELAXED_ORDERING | 1 << 25), 0);
  EXPECT_EQ(attempt(IBV_ACCESS_REMOTE_WRITE), EINVAL);
  EXPECT_EQ(attempt(IBV_ACCESS_REMOTE_ATOMIC), EINVAL);
  EXPECT_EQ(attempt(1 << 15), EINVAL);
}

TEST(Region, OfNoLengthIsRefused) {
  const Endpoint self;
  for (uint8_t* address :
       {self.buffer.data(), self.buffer.data() + 1, static_cast<uint8_t*>(nullptr)}) {
    for (const unsigned access : {kFullAccess, kFullAccess | IBV_ACCESS_ON_DEMAND})
      EXPECT_EQ(refusal(ibv_reg_mr(self.pd, address, 0, access)), EINVAL);
  }
}

TEST(Region, TheRangeMustBeMappedAndAllowTheAccess) {
  const Endpoint self;
  const Buffer pages(6 * kPage);
  const auto attempt = [&](size_t offset, size_t length, unsigned access) {
    return refusal(ibv_reg_mr(self.pd, pages.data() + offset, length, access));
  };
  ASSERT_EQ(mprotect(pages.data() + kPage, kPage, PROT_READ), 0);
  ASSERT_EQ(mprotect(pages.data() + 2 * kPage, kPage, PROT_NONE), 0);
  EXPECT_EQ(attempt(0, 2 * kPage, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(attempt(0, kPage + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  EXPECT_EQ(attempt(2 * kPage, 1, 0), EFAULT);
  ASSERT_EQ(munmap(pages.data() + 4 * kPage, kPage), 0);
  EXPECT_EQ(attempt(3 * kPage, 3 * kPage, 0), EFAULT);
  EXPECT_EQ(refusal(ibv_reg_mr(self.pd, nullptr, kPage, 0)), EFAULT);
  EXPECT_EQ(attempt(0, SIZE_MAX, 0), EINVAL);
}

TEST(Region, ReadOnlyMemoryServesReadsAndSends) {
  auto [peer, self] = Pair();
  const Buffer pages(2 * kPage);
  fill(pages.all(), 1);
  ASSERT_EQ(mprotect(pages.data(), pages.size(), PROT_READ), 0);
  const auto mr = register_memory(self.pd, pages.all(), IBV_ACCESS_REMOTE_READ);
  peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ, .length = 2 * kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(0, 2 * kPage, 1));

  const auto no_access = register_memory(self.pd, pages.all(), 0);
  peer.receive({.offset = 2 * kPage});
  ASSERT_EQ(self.try_post({}, {{address_of(pages.data()), kPage, no_access->lkey}}), 0);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_TRUE(peer.holds(2 * kPage, kPage, 1));
}

TEST(Region, AnIovaReplacesTheAddressForBothKeys) {
  constexpr uint64_t kIova = 0x7000'0000'0010;
  auto [peer, self] = Pair();
  const ibv_mr remote = peer([](Endpoint& e) {
    return *keep(own(ibv_reg_mr_iova(e.pd, e.buffer.data() + 16, 3 * kPage, kIova, kFullAccess)));
  });
  const auto local = own(ibv_reg_mr_iova(self.pd, self.buffer.data(), 4 * kPage, kPage, 0));
  self.links[0].remote.address = kIova;
  self.links[0].remote.rkey = remote.rkey;
  fill(self.buffer.part(5, 2 * kPage), 1);
  ASSERT_EQ(self.try_post({.op = IBV_WR_RDMA_WRITE, .remote_offset = 100},
                          {{kPage + 5, 2 * kPage, local->lkey}}),
            0);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(peer.holds(116, 2 * kPage, 1));

  self.aim_at(remote);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_REM_ACCESS_ERR);
}

TEST(Region, AZeroBasedRegionIsAddressedByOffset) {
  auto [peer, self] = Pair();
  self.links[0].remote.rkey = peer.expose(kPage, kPage, kFullAccess | IBV_ACCESS_ZERO_BASED).rkey;
  self.links[0].remote.address = 0;
  fill(self.buffer.part(0, 8), 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .remote_offset = 24}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(kPage + 24, 8, 1));
}

TEST(Region, OverlappingRegionsShowTheSameBytesAndEndSeparately) {
  auto [peer, self] = Pair();
  const ibv_mr inner = peer.expose(kPage + 100, 3 * kPage);
  fill(self.buffer.part(0, 3 * kPage), 1);
  const Request write{.op = IBV_WR_RDMA_WRITE, .length = 3 * kPage, .remote_offset = kPage + 100};
  EXPECT_EQ(self.execute(write), IBV_WC_SUCCESS);

  self.aim_at(inner);
  const Request read{.op = IBV_WR_RDMA_READ, .length = 3 * kPage, .offset = 4 * kPage};
  EXPECT_EQ(self.execute(read), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(4 * kPage, 3 * kPage), 1));

  peer([](Endpoint& e) { e.mr.reset(); });
  peer.fill(kPage + 100, 3 * kPage, 2);
  EXPECT_EQ(self.execute(read), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(4 * kPage, 3 * kPage), 2));
}

TEST(Region, MayCoverMappingsOfDifferentKinds) {
  auto [peer, self] = Pair();
  const ibv_mr region = peer([](Endpoint& e) {
    e.mr.reset();
    EXPECT_NE(mmap(e.buffer.data() + kPage, kPage, PROT_READ | PROT_WRITE,
                   MAP_FIXED | MAP_SHARED | MAP_ANONYMOUS, -1, 0),
              MAP_FAILED);
    e.mr = register_memory(e.pd, e.buffer.part(8, 4 * kPage));
    return *e.mr;
  });
  self.aim_at(region);
  fill(self.buffer.part(0, 4 * kPage), 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .length = 4 * kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(8, 4 * kPage, 1));
}

TEST(Region, AnOldKeyDoesNotOpenItsSuccessor) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  peer([](Endpoint& e) {
    e.mr.reset();
    e.mr = register_memory(e.pd, e.buffer.all());
  });
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(peer.untouched());
}

TEST(Region, APeerFollowsRegionsThatComeAndGo) {
  auto [peer, self] = Pair();
  // More rounds than an 8-bit tag has values.
  for (uint32_t round = 1; round <= 300; ++round) {
    const size_t offset = round % 7 * kPage;
    self.aim_at(peer([=](Endpoint& e) {
      e.mr.reset();
      e.mr = register_memory(e.pd, e.buffer.part(offset, 2 * kPage));
      return *e.mr;
    }));
    fill(self.buffer.part(0, 2 * kPage), round);
    ASSERT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .length = 2 * kPage}), IBV_WC_SUCCESS);
    ASSERT_TRUE(peer.holds(offset, 2 * kPage, round));
  }
}

TEST(Region, MayLieInABufferThatTheDeviceAllocates) {
  auto [peer, self] = Pair();
  ibv_buf* buffer = nullptr;
  auto* bytes = static_cast<uint8_t*>(ibv_alloc_buf(self.pd, kPage, &buffer));
  ASSERT_NE(bytes, nullptr);
  EXPECT_EQ(refusal(ibv_reg_buf_mr(self.pd, buffer, bytes + 1, kPage, kFullAccess)), EINVAL);
  auto mr = own(ibv_reg_buf_mr(self.pd, buffer, bytes, kPage, kFullAccess));
  peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  peer.fill(0, kPage, 1);
  EXPECT_EQ(peer.execute({.op = kWrite, .length = kPage}), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds({bytes, kPage}, 1));
  mr.reset();
  ibv_free_buf(buffer);
}

TEST(Reregistration, MovesTheRange) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  self.aim_at(peer([](Endpoint& e) {
    uint8_t* start = e.buffer.data() + kPage;
    EXPECT_EQ(ibv_rereg_mr(e.mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, start, kPage, 0), 0);
    EXPECT_EQ(e.mr->addr, start);
    EXPECT_EQ(e.mr->length, kPage);
    return *e.mr;
  }));
  fill(self.buffer.part(0, 8), 1);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.holds(kPage, 8, 1));
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .remote_offset = kPage}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Reregistration, ChangesTheAccessAndKeepsTheKeys) {
  auto [peer, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  peer([](Endpoint& e) {
    const int access = IBV_ACCESS_REMOTE_READ;
    EXPECT_EQ(ibv_rereg_mr(e.mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, access), 0);
  });
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_REM_ACCESS_ERR);
}

TEST(Reregistration, ChangesThePd) {
  auto [peer, self] = Pair();
  const auto pd = own(ibv_alloc_pd(self.context));
  const auto mr = register_memory(pd, self.buffer.all());
  ASSERT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, self.pd, nullptr, 0, 0), 0);
  EXPECT_EQ(mr->pd, self.pd.get());
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .lkey = mr->lkey}), IBV_WC_SUCCESS);
}

TEST(Reregistration, BadInputLeavesTheRegionUsable) {
  auto [peer, self] = Pair();
  EXPECT_EQ(ibv_rereg_mr(self.mr, 1 << 10, nullptr, nullptr, 0, 0), IBV_REREG_MR_ERR_INPUT);
  EXPECT_EQ(ibv_rereg_mr(self.mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, nullptr, 0, 0),
            IBV_REREG_MR_ERR_INPUT);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace hv::test
