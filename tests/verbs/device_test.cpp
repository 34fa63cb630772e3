// What the device says about itself, the limits that it keeps, and the lifetimes of its objects.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>
#include <cstring>

#include "../../src/base/newer_verbs.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

std::string text_of(const ibv_gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.raw, text.data(), text.size());
}

TEST(Device, ThereIsOneAndItOutlivesItsList) {
  int count = 0;
  ibv_device** list = ibv_get_device_list(&count);
  ASSERT_EQ(count, 1);
  EXPECT_EQ(list[1], nullptr);
  EXPECT_EQ(list[0]->node_type, IBV_NODE_CA);
  EXPECT_EQ(list[0]->transport_type, IBV_TRANSPORT_IB);
  ibv_context* context = ibv_open_device(list[0]);
  ibv_free_device_list(list);
  ASSERT_NE(context, nullptr);
  EXPECT_STREQ(ibv_get_device_name(context->device), "hostverbs0");
  EXPECT_NE(ibv_get_device_guid(context->device), 0U);
  EXPECT_EQ(ibv_get_device_guid(context->device), limits_of(context).node_guid);
  EXPECT_GE(context->num_comp_vectors, 1);
  EXPECT_EQ(ibv_close_device(context), 0);
}

TEST(Device, BothQueriesAgree) {
  const auto context = open_device();
  const ibv_device_attr limits = limits_of(context);
  EXPECT_EQ(limits.phys_port_cnt, 1);
  EXPECT_EQ(limits.atomic_cap, IBV_ATOMIC_HCA);
  EXPECT_GE(limits.max_sge, 6);
  ibv_device_attr_ex extended{};
  ASSERT_EQ(ibv_query_device_ex(context, nullptr, &extended), 0);
  EXPECT_EQ(extended.orig_attr.node_guid, limits.node_guid);
  EXPECT_EQ(extended.orig_attr.max_qp_wr, limits.max_qp_wr);
  EXPECT_STREQ(extended.orig_attr.fw_ver, limits.fw_ver);
}

// Programs choose their verbs by these flags, so each needs a test that uses what it stands for.
TEST(Device, AdvertisesWhatWorksAndNoMore) {
  const auto context = open_device();
  ibv_device_attr_ex extended{};
  ASSERT_EQ(ibv_query_device_ex(context, nullptr, &extended), 0);
  const uint64_t flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT |
                         IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                         IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_XRC |
                         IBV_DEVICE_MEM_MGT_EXTENSIONS | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
  EXPECT_EQ(limits_of(context).device_cap_flags, flags);
  EXPECT_EQ(extended.device_cap_flags_ex, flags | newer::kDeviceFlushGlobal |
                                              newer::kDeviceFlushPersistent |
                                              newer::kDeviceAtomicWrite);
  const uint32_t messages = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
  const uint32_t reliable = messages | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ |
                            IBV_ODP_SUPPORT_ATOMIC | newer::kOdpAtomicWrite;
  EXPECT_EQ(extended.odp_caps.per_transport_caps.ud_odp_caps, messages);
  EXPECT_EQ(extended.odp_caps.per_transport_caps.uc_odp_caps, messages | IBV_ODP_SUPPORT_WRITE);
  EXPECT_EQ(extended.odp_caps.per_transport_caps.rc_odp_caps, reliable | newer::kOdpFlush);
  EXPECT_EQ(extended.xrc_odp_caps, reliable & ~IBV_ODP_SUPPORT_RECV);
}

TEST(Device, HasOneActiveEthernetPort) {
  const auto context = open_device();
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(context, 1, &port), 0);
  EXPECT_EQ(port.state, IBV_PORT_ACTIVE);
  EXPECT_EQ(port.link_layer, IBV_LINK_LAYER_ETHERNET);
  EXPECT_EQ(port.active_mtu, IBV_MTU_4096);
  EXPECT_EQ(port.max_mtu, IBV_MTU_4096);
  EXPECT_EQ(port.lid, 0);
  EXPECT_EQ(port.flags, IBV_QPF_GRH_REQUIRED);
  EXPECT_EQ(ibv_query_port(context, 0, &port), EINVAL);
  EXPECT_EQ(ibv_query_port(context, 2, &port), EINVAL);

  __be16 pkey = 0;
  EXPECT_EQ(ibv_query_pkey(context, 1, 0, &pkey), 0);
  EXPECT_EQ(pkey, 0xffff);
  EXPECT_EQ(ibv_get_pkey_index(context, 1, pkey), 0);
  EXPECT_EQ(ibv_query_pkey(context, 1, 1000, &pkey), -1);
}

TEST(Device, TheOldPortQueryWritesOnlyTheOldStructure) {
  const auto context = open_device();
  alignas(ibv_port_attr) std::array<uint8_t, 64> bytes{};
  fill(Bytes(bytes).subspan(48), 1);
  // The parentheses keep the header's macro out.
  ASSERT_EQ((ibv_query_port)(context, 1, reinterpret_cast<_compat_ibv_port_attr*>(bytes.data())),
            0);
  EXPECT_EQ(bytes[0], IBV_PORT_ACTIVE);
  EXPECT_TRUE(holds(Bytes(bytes).subspan(48), 1));
}

TEST(Device, TheChosenAddressIsTheOnlyGid) {
  const auto context = open_device();
  ibv_port_attr port{};
  ASSERT_EQ(ibv_query_port(context, 1, &port), 0);
  ibv_gid gid{};
  for (int index = 0; index < port.gid_tbl_len; ++index) {
    ASSERT_EQ(ibv_query_gid(context, 1, index, &gid), 0);
    EXPECT_EQ(text_of(gid), index == 0 ? "::ffff:127.0.0.1" : "::");
  }
  EXPECT_EQ(ibv_query_gid(context, 1, port.gid_tbl_len, &gid), -1);
  EXPECT_EQ(ibv_query_gid(context, 2, 0, &gid), -1);

  std::array<ibv_gid_entry, 4> table{};
  ASSERT_EQ(ibv_query_gid_table(context, table.data(), table.size(), 0), 1);
  ASSERT_EQ(ibv_query_gid_ex(context, 1, 0, &table[1], 0), 0);
  for (const ibv_gid_entry& entry : {table[0], table[1]}) {
    EXPECT_EQ(text_of(entry.gid), "::ffff:127.0.0.1");
    EXPECT_EQ(entry.gid_type, IBV_GID_TYPE_ROCE_V2);
    EXPECT_EQ(entry.port_num, 1U);
  }
  EXPECT_EQ(ibv_query_gid_ex(context, 1, 1, &table[1], 0), ENODATA);
  EXPECT_EQ(ibv_query_gid_ex(context, 1, 0, &table[1], 1), EINVAL);
}

TEST(Device, NamesAndRatesAreRdmaCores) {
  EXPECT_STREQ(ibv_wc_status_str(IBV_WC_RETRY_EXC_ERR), "transport retry counter exceeded");
  EXPECT_STREQ(ibv_wc_status_str(IBV_WC_WR_FLUSH_ERR), "Work Request Flushed Error");
  EXPECT_STREQ(ibv_event_type_str(IBV_EVENT_CQ_ERR), "CQ error");
  EXPECT_STREQ(ibv_port_state_str(IBV_PORT_ACTIVE), "active");
  EXPECT_STREQ(ibv_node_type_str(IBV_NODE_CA), "InfiniBand channel adapter");
  EXPECT_STREQ(ibv_wc_status_str(static_cast<ibv_wc_status>(31)), "unknown");
  EXPECT_EQ(ibv_rate_to_mult(IBV_RATE_10_GBPS), 4);
  EXPECT_EQ(mult_to_ibv_rate(4), IBV_RATE_10_GBPS);
  EXPECT_EQ(ibv_rate_to_mbps(IBV_RATE_100_GBPS), 103125);
  EXPECT_EQ(mbps_to_ibv_rate(103125), IBV_RATE_100_GBPS);
}

TEST(Device, WhatIsNotOfferedIsNeitherAdvertisedNorAccepted) {
  Endpoint self({.type = IBV_QPT_UD});
  ibv_device_attr_ex device{};
  ASSERT_EQ(ibv_query_device_ex(self.context, nullptr, &device), 0);
  const auto error_of = [](const void* object) { return object == nullptr ? errno : 0; };

  EXPECT_EQ(device.tm_caps.max_num_tags, 0U);
  ibv_srq_init_attr_ex matching{.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD,
                                .srq_type = IBV_SRQT_TM,
                                .pd = self.pd};
  EXPECT_EQ(error_of(ibv_create_srq_ex(self.context, &matching)), EOPNOTSUPP);

  ibv_qp_init_attr raw = self.qp_init_attributes();
  raw.qp_type = IBV_QPT_RAW_PACKET;
  EXPECT_EQ(refusal(ibv_create_qp(self.pd, &raw)), EOPNOTSUPP);
}

TEST(Limits, OfACq) {
  const auto context = open_device();
  const auto create = [&](int size, int vector) {
    return refusal(ibv_create_cq(context, size, nullptr, nullptr, vector));
  };
  const int most = limits_of(context).max_cqe;
  EXPECT_EQ(create(most, context->num_comp_vectors - 1), 0);
  EXPECT_EQ(create(most + 1, 0), EINVAL);
  EXPECT_EQ(create(0, 0), EINVAL);
  EXPECT_EQ(create(-1, 0), EINVAL);
  EXPECT_EQ(create(1, context->num_comp_vectors), EINVAL);
  EXPECT_EQ(create(1, -1), EINVAL);
}

TEST(Limits, OfAQp) {
  const Endpoint self;
  const ibv_device_attr limits = limits_of(self.context);
  const auto create = [&](uint32_t ibv_qp_cap::*field, uint32_t value) {
    ibv_qp_init_attr initial = self.qp_init_attributes();
    initial.cap.*field = value;
    return refusal(ibv_create_qp(self.pd, &initial));
  };
  for (const auto& [field, most] : {std::pair{&ibv_qp_cap::max_send_wr, limits.max_qp_wr},
                                    {&ibv_qp_cap::max_recv_wr, limits.max_qp_wr},
                                    {&ibv_qp_cap::max_send_sge, limits.max_sge},
                                    {&ibv_qp_cap::max_recv_sge, limits.max_sge},
                                    {&ibv_qp_cap::max_inline_data, 1024}}) {
    SCOPED_TRACE(most);
    EXPECT_EQ(create(field, 0), 0);
    EXPECT_EQ(create(field, most), 0);
    EXPECT_EQ(create(field, most + 1), EINVAL);
    EXPECT_EQ(create(field, UINT32_MAX), EINVAL);
  }
}

TEST(Limits, OfAnSrq) {
  const Endpoint self;
  const ibv_device_attr limits = limits_of(self.context);
  const auto create = [&](uint32_t depth, uint32_t sges) {
    ibv_srq_init_attr initial{.attr = {depth, sges}};
    return refusal(ibv_create_srq(self.pd, &initial));
  };
  EXPECT_EQ(create(limits.max_srq_wr, 1), 0);
  EXPECT_EQ(create(1, limits.max_srq_sge), 0);
  EXPECT_EQ(create(limits.max_srq_wr + 1, 1), EINVAL);
  EXPECT_EQ(create(1, limits.max_srq_sge + 1), EINVAL);
  EXPECT_EQ(create(0, 1), EINVAL);
}

// `room` more objects fit, the next does not, and destroying one makes room again.
template <class Create>
void expect_room_for(int room, Create create) {
  std::vector<decltype(own(create()))> objects;
  objects.reserve(room);
  for (int i = 0; i < room; ++i) objects.push_back(own(create()));
  EXPECT_EQ(refusal(create()), ENOMEM);
  objects.pop_back();
  EXPECT_EQ(refusal(create()), 0);
}

TEST(Limits, OfTheNumberOfPdsAndAhs) {
  const Endpoint self;
  const ibv_device_attr limits = limits_of(self.context);
  ibv_ah_attr path = self.path_to(self.card());
  expect_room_for(limits.max_pd - 1, [&] { return ibv_alloc_pd(self.context); });
  expect_room_for(limits.max_ah, [&] { return ibv_create_ah(self.pd, &path); });
}

TEST(Limits, OfTheNumberOfMrs) {
  const Endpoint self;
  uint64_t word = 0;
  expect_room_for(limits_of(self.context).max_mr - 1,
                  [&] { return ibv_reg_mr(self.pd, &word, sizeof word, 0); });
}

TEST(Limits, OfTheNumberOfQueues) {
  const Endpoint self({.send_depth = 1, .recv_depth = 1});
  const ibv_device_attr limits = limits_of(self.context);
  ibv_qp_init_attr qp = self.qp_init_attributes();
  ibv_srq_init_attr srq{.attr = {1, 1}};
  expect_room_for(limits.max_cq - 1,
                  [&] { return ibv_create_cq(self.context, 1, nullptr, nullptr, 0); });
  expect_room_for(limits.max_qp - 1, [&] { return ibv_create_qp(self.pd, &qp); });
  expect_room_for(limits.max_srq, [&] { return ibv_create_srq(self.pd, &srq); });
}

TEST(Lifetime, AnObjectInUseCannotBeDestroyedAndStillWorks) {
  auto [peer, self] = Pair({.srq_depth = 4});
  ASSERT_EQ(ibv_dealloc_pd(self.pd), EBUSY);
  ASSERT_EQ(ibv_destroy_cq(self.cq), EBUSY);
  ASSERT_EQ(ibv_destroy_srq(self.srq), EBUSY);
  ASSERT_EQ(ibv_destroy_comp_channel(self.channel), EBUSY);
  self.receive({.id = 1});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(1));
}

TEST(Lifetime, EachKindOfObjectHoldsItsPd) {
  const Endpoint self;
  const auto pd = own(ibv_alloc_pd(self.context));
  const auto dealloc_with = [&](auto* object) {
    const auto owner = own(object);
    return ibv_dealloc_pd(pd);
  };
  ibv_qp_init_attr qp = self.qp_init_attributes();
  ibv_srq_init_attr srq{.attr = {1, 1}};
  ibv_ah_attr path = self.path_to(self.card());
  ASSERT_EQ(dealloc_with(ibv_reg_mr(pd, self.buffer.data(), 8, 0)), EBUSY);
  ASSERT_EQ(dealloc_with(ibv_create_qp(pd, &qp)), EBUSY);
  ASSERT_EQ(dealloc_with(ibv_create_srq(pd, &srq)), EBUSY);
  ASSERT_EQ(dealloc_with(ibv_create_ah(pd, &path)), EBUSY);
}

TEST(Lifetime, AQpNeedsCqsOfItsOwnContext) {
  const Endpoint self;
  const Endpoint other;
  for (ibv_cq* cq : {static_cast<ibv_cq*>(nullptr), other.cq.get()}) {
    for (const auto field : {&ibv_qp_init_attr::send_cq, &ibv_qp_init_attr::recv_cq}) {
      ibv_qp_init_attr initial = self.qp_init_attributes();
      initial.*field = cq;
      EXPECT_EQ(refusal(ibv_create_qp(self.pd, &initial)), EINVAL);
    }
  }
}

TEST(Lifetime, ClosingAContextEndsWhatItStillHolds) {
  auto [peer, self] = Pair({.timeout = 14});
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_SUCCESS);
  peer([](Endpoint& e) {
    // As the kernel does for a program that closes the device without tidying up.
    const auto abandon = [](auto&... owners) { (static_cast<void>(owners.release()), ...); };
    abandon(e.links[0].qp, e.cq, e.channel, e.mr, e.pd);
    e.context.reset();
  });
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(peer.untouched());
}

}  // namespace
}  // namespace hv::test
