// Devices are as separate as adapters.
#include <fcntl.h>
#include <sys/mman.h>

#include "devices/setup.hpp"

namespace hv::test {
namespace {

using Separation = OnEachLink;
INSTANTIATE_TEST_SUITE_P(Links, Separation, each_link(), link_name);

// The card of a QP on device 1, with the GID of device 0.
Card misaddressed(Card card) {
  card.gid.raw[14] = 1;
  return card;
}

TEST(DeviceList, HasEachNameWithItsOwnGuidAndGid) {
  use_devices(" roceP1s0 = 127.0.1.1 , b=127.0.2.1\r\n");
  int count = 0;
  ibv_device** list = ibv_get_device_list(&count);
  ASSERT_EQ(count, 2);
  EXPECT_EQ(list[2], nullptr);
  EXPECT_STREQ(ibv_get_device_name(list[0]), "roceP1s0");
  EXPECT_STREQ(list[1]->dev_name, "uverbs1");
  EXPECT_NE(ibv_get_device_guid(list[0]), ibv_get_device_guid(list[1]));
  const auto second = open_device(1);
  EXPECT_EQ(second->device, list[1]);
  EXPECT_EQ(limits_of(second).node_guid, ibv_get_device_guid(list[1]));
  EXPECT_EQ(gid_text(second, 0), "::ffff:127.0.2.1");
  EXPECT_EQ(gid_text(second, 1), "::");
  ibv_free_device_list(list);
}

TEST_P(Separation, OneProcessConnectsTwoOfItsDevices) {
  Endpoint first;
  Endpoint second({.device = 1});
  join(first, second);
  for (uint8_t round = 1; round <= 3; ++round) {
    first.buffer.data()[0] = round;
    ASSERT_EQ(first.execute(kSmallWrite), IBV_WC_SUCCESS);
    EXPECT_EQ(second.buffer.data()[0], round);
    first.receive({.id = round});
    ASSERT_EQ(second.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(first.next(), done(round));
  }
}

TEST_P(Separation, AnRcQpIsSilentAtAnotherDevicesAddress) {
  Peer peer({.device = 1});
  Endpoint self({.timeout = 8, .retry_cnt = 1});
  peer.connect(self.card());
  self.connect(misaddressed(peer.card()));
  self.buffer.data()[0] = 1;
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(peer.untouched());
}

TEST_P(Separation, AUcQpTakesNothingAtAnotherDevicesAddress) {
  Peer peer({.type = IBV_QPT_UC, .device = 1});
  Endpoint self({.type = IBV_QPT_UC});
  peer.connect(self.card());
  self.connect(misaddressed(peer.card()));
  peer.receive({});
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.receives_nothing());
}

TEST_P(Separation, AUdQpTakesOnlyWhatIsSentToItsDevice) {
  Peer peer({.type = IBV_QPT_UD, .device = 1});
  Endpoint self({.type = IBV_QPT_UD});
  peer.connect(self.card());
  peer.receive({});
  self.connect(misaddressed(peer.card()));
  EXPECT_EQ(self.execute({.length = 8}), IBV_WC_SUCCESS);
  self.connect(peer.card());
  EXPECT_EQ(self.execute({.length = 16}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next().byte_len, kGrhBytes + 16);
}

TEST_P(Separation, KeysOfAnotherDeviceAreRefused) {
  Endpoint first;
  Endpoint second({.device = 1});
  join(first, second);
  const auto on_first = register_memory(first.pd, second.buffer.all());
  EXPECT_EQ(first.execute({.op = kWrite, .rkey = on_first->rkey}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Objects, OfAnotherDeviceAreRefused) {
  use_devices();
  const Endpoint first;
  const Endpoint second({.device = 1});
  ibv_qp_init_attr initial = first.qp_init_attributes();
  EXPECT_EQ(refusal(ibv_create_qp(second.pd, &initial)), EINVAL);
}

TEST(Objects, AFileHasAnXrcDomainOnEachDevice) {
  use_devices();
  const auto first = open_device();
  const auto second = open_device(1);
  ibv_xrcd_init_attr attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
                          memfd_create("xrcd", 0), O_CREAT | O_EXCL};
  const auto domain = own(ibv_open_xrcd(first, &attr));
  EXPECT_EQ(refusal(ibv_open_xrcd(first, &attr)), EEXIST);
  EXPECT_EQ(refusal(ibv_open_xrcd(second, &attr)), 0);
  close(attr.fd);
}

TEST(Multicast, ReachesOnlyTheAttachedQpOfEachDevice) {
  use_devices();
  Endpoint sender({.type = IBV_QPT_UD});
  Endpoint member({.type = IBV_QPT_UD, .device = 1});
  const Card group{.gid = {.raw = {0xff, 0x0e, 0x68, 0x76, 0xde}}, .qpn = 0xffffff};
  member.connect(sender.card());
  sender.connect(group);
  member.receive({.id = 1});
  sender.receive({.id = 2});
  ASSERT_EQ(ibv_attach_mcast(member.qp(), &group.gid, 0), 0);
  EXPECT_EQ(sender.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(member.next(), done(1));
  EXPECT_TRUE(stays_empty(sender.cq));
  EXPECT_EQ(ibv_detach_mcast(member.qp(), &group.gid, 0), 0);
}

TEST(Fault, OfAPortLeavesTheOtherDeviceWorking) {
  use_devices();
  setenv("HOSTVERBS_FAULT", "MLX5_1:port-down@2", 1);
  const Options failing{.timeout = 8, .retry_cnt = 1, .device = 1};
  Endpoint first;
  Endpoint first_peer;
  Endpoint second(failing);
  Endpoint second_peer(failing);
  join(first, first_peer);
  join(second, second_peer);
  for (int i = 0; i < 3; ++i) ASSERT_EQ(first.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(port_of(second.context).state, IBV_PORT_ACTIVE);
  second.post(kSmallWrite);
  second.post(kSmallWrite);
  EXPECT_EQ(next_event(second.context).event_type, IBV_EVENT_PORT_ERR);
  EXPECT_EQ(port_of(first.context).state, IBV_PORT_ACTIVE);
  EXPECT_EQ(first.execute(kSmallWrite), IBV_WC_SUCCESS);
}

TEST(Fault, OfRequestsOrPacketsStrikesOneDevice) {
  use_devices("a=127.0.1.1,b=127.0.2.1,c=127.0.3.1");
  setenv("HOSTVERBS_FAULT", "b:write=REM_OP_ERR,c:drop", 1);
  for (const auto& [device, status] :
       {std::pair(size_t{0}, IBV_WC_SUCCESS), {1, IBV_WC_REM_OP_ERR}, {2, IBV_WC_RETRY_EXC_ERR}}) {
    Options options{.device = device};
    if (status == IBV_WC_RETRY_EXC_ERR) options.timeout = 8;
    Endpoint self(options);
    Endpoint peer(options);
    join(self, peer);
    EXPECT_EQ(self.execute(kSmallWrite), status);
  }
}

TEST(InfiniBand, EachDeviceHasItsOwnLid) {
  use_devices();
  setenv("HOSTVERBS_LIKE", "infiniband", 1);
  const Endpoint target({.grh = false, .device = 1});
  EXPECT_EQ(port_of(target.context).lid, 2);
  for (const uint16_t dlid : {uint16_t{1}, uint16_t{2}}) {
    Endpoint first({.timeout = 8, .retry_cnt = 1, .grh = false});
    Endpoint second({.grh = false, .device = 1});
    second.connect(first.card());
    first.connect(second.card(), 0, IBV_QPS_INIT);
    Transition step = first.transition(IBV_QPS_RTR, second.card());
    step.attributes.ah_attr.dlid = dlid;
    ASSERT_EQ(step.apply(first.qp()), 0);
    first.connect(second.card());
    EXPECT_EQ(first.execute(kSmallWrite), dlid == 2 ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
  }
}

}  // namespace
}  // namespace hv::test
