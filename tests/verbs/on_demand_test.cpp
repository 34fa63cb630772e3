// On-demand paging: a region stands for whatever is at its addresses.
#include <gtest/gtest.h>
#include <sys/mman.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr unsigned kOnDemand = kFullAccess | IBV_ACCESS_ON_DEMAND;

void replace_pages(Bytes pages, int protection = PROT_READ | PROT_WRITE) {
  EXPECT_NE(
      mmap(pages.data(), pages.size(), protection, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      MAP_FAILED);
}

void register_everything(Endpoint& e) {
  e.mr = own(ibv_reg_mr(e.pd, nullptr, SIZE_MAX, kOnDemand));
}

TEST(OnDemand, FollowsPagesThatAreReplaced) {
  auto [peer, self] = Pair({.mr_access = kOnDemand});
  const Request write{.op = kWrite, .length = 3 * kPage};
  for (uint32_t round = 1; round <= 3; ++round) {
    peer([](Endpoint& e) { replace_pages(e.buffer.all()); });
    replace_pages(self.buffer.all());
    fill(self.buffer.part(0, 3 * kPage), round);
    ASSERT_EQ(self.execute(write), IBV_WC_SUCCESS);
    EXPECT_TRUE(peer.holds(0, 3 * kPage, round));
  }
}

TEST(OnDemand, AnImplicitRegionServesEveryKindOfRequest) {
  Peer peer;
  Endpoint self;
  peer([](Endpoint& e) { register_everything(e); });
  register_everything(self);
  join(peer, self);

  fill(self.buffer.part(0, 2 * kPage), 1);
  peer.receive({.id = 1, .length = 2 * kPage});
  EXPECT_EQ(self.execute({.length = 2 * kPage}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .length = 2 * kPage, .offset = 4 * kPage}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(4 * kPage, 2 * kPage), 1));
  const Request add{
      .op = IBV_WR_ATOMIC_FETCH_AND_ADD, .remote_offset = 8 * kPage, .compare_add = 5};
  EXPECT_EQ(self.execute(add), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.word(8 * kPage), 5U);

  // Memory that was not there at the registration.
  const Buffer later(kPage, Memory::kHeap);
  fill(later.all(), 2);
  ASSERT_EQ(self.try_post({.op = kWrite}, {{address_of(later.data()), kPage, self.mr->lkey}}), 0);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(peer.holds(0, kPage, 2));
}

TEST(OnDemand, ATargetWithoutPagesRefusesAccess) {
  auto [peer, self] = Pair({.mr_access = kOnDemand});
  peer([](Endpoint& e) { replace_pages(e.buffer.all(), PROT_NONE); });
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_REM_ACCESS_ERR);
}

TEST(OnDemand, ARequestFromOrIntoNoPagesFails) {
  Peer peer;
  Endpoint self({.mr_access = kOnDemand});
  join(peer, self);
  join(peer, self, peer.add_qp(), self.add_qp());
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  ASSERT_EQ(munmap(self.buffer.data() + kPage, kPage), 0);
  EXPECT_EQ(self.execute({.op = kWrite, .offset = kPage}), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .offset = kPage, .qp = 1}), IBV_WC_LOC_PROT_ERR);
}

TEST(OnDemand, AdviceBringsPagesIn) {
  const Endpoint self({.mr_access = kOnDemand});
  const auto present_after = [&](ibv_advise_mr_advice advice) {
    ibv_sge page = self.sge(kPage, kPage);
    EXPECT_EQ(ibv_advise_mr(self.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &page, 1), 0);
    unsigned char state = 0;
    EXPECT_EQ(mincore(self.buffer.data() + kPage, kPage, &state), 0);
    return (state & 1) != 0;
  };
  EXPECT_FALSE(present_after(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT));
  EXPECT_TRUE(present_after(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE));
}

TEST(OnDemand, BadAdviceIsRefused) {
  const Endpoint self({.mr_access = IBV_ACCESS_ON_DEMAND});
  const auto pinned = register_memory(self.pd, self.buffer.part(0, 8));
  const auto advise = [&](ibv_sge sge,
                          ibv_advise_mr_advice advice = IBV_ADVISE_MR_ADVICE_PREFETCH) {
    return ibv_advise_mr(self.pd, advice, IBV_ADVISE_MR_FLAG_FLUSH, &sge, 1);
  };
  EXPECT_EQ(advise(self.sge(0, 8)), 0);
  EXPECT_EQ(advise(self.sge(0, 8), IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE), EPERM);
  EXPECT_EQ(advise(self.sge(0, 8), static_cast<ibv_advise_mr_advice>(3)), EOPNOTSUPP);
  EXPECT_EQ(advise(self.sge(self.buffer.size(), 8)), EFAULT);
  EXPECT_EQ(advise({address_of(self.buffer.data()), 8, pinned->lkey}), EINVAL);
  ASSERT_EQ(munmap(self.buffer.data() + kPage, kPage), 0);
  EXPECT_EQ(advise(self.sge(kPage, 8)), EFAULT);
}

}  // namespace
}  // namespace hv::test
