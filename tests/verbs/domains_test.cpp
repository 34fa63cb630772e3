// Parent and thread domains.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

TEST(ParentDomain, StandsForItsPdAndKeepsWhatItIsMadeOf) {
  Peer peer;
  Endpoint self;
  ibv_td_init_attr no_options{};
  const auto td = own(ibv_alloc_td(self.context, &no_options));
  ibv_parent_domain_init_attr parts{.pd = self.pd, .td = td};
  const auto parent = own(ibv_alloc_parent_domain(self.context, &parts));
  EXPECT_EQ(ibv_dealloc_td(td), EBUSY);

  // The region is in the plain PD.
  ibv_qp_init_attr initial = self.qp_init_attributes();
  self.links[0].qp = own(ibv_create_qp(parent, &initial));
  join(peer, self);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_dealloc_pd(parent), EBUSY);
  self.links.clear();

  ibv_cq_init_attr_ex cq{.cqe = 1, .comp_mask = IBV_CQ_INIT_ATTR_MASK_PD, .parent_domain = parent};
  const auto held = own(ibv_cq_ex_to_cq(ibv_create_cq_ex(self.context, &cq)));
  EXPECT_EQ(ibv_dealloc_pd(parent), EBUSY);
  cq.parent_domain = self.pd;
  EXPECT_EQ(refusal(ibv_cq_ex_to_cq(ibv_create_cq_ex(self.context, &cq))), EINVAL);
}

TEST(ParentDomain, ItsAllocatorSuppliesTheSendQueue) {
  const Endpoint self;
  struct Heap {
    void* next;
    void* freed = nullptr;
  } heap{self.buffer.data()};
  ibv_parent_domain_init_attr parts{
      .pd = self.pd,
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc = [](ibv_pd*, void* it, size_t, size_t,
                  uint64_t) { return static_cast<Heap*>(it)->next; },
      .free = [](ibv_pd*, void* it, void* bytes,
                 uint64_t) { static_cast<Heap*>(it)->freed = bytes; },
      .pd_context = &heap};
  const auto parent = own(ibv_alloc_parent_domain(self.context, &parts));
  ibv_qp_init_attr initial = self.qp_init_attributes();
  EXPECT_EQ(refusal(ibv_create_qp(parent, &initial)), 0);
  EXPECT_EQ(heap.freed, self.buffer.data());

  heap = {IBV_ALLOCATOR_USE_DEFAULT};
  EXPECT_EQ(refusal(ibv_create_qp(parent, &initial)), 0);
  EXPECT_EQ(heap.freed, nullptr);
  heap = {nullptr};
  EXPECT_EQ(refusal(ibv_create_qp(parent, &initial)), ENOMEM);
}

}  // namespace
}  // namespace hv::test
