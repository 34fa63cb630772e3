// The connection manager picks the device by address.
#include "support/cm.hpp"
#include "devices/setup.hpp"

namespace hv::test {
namespace {

using CmDevices = OnEachLink;
INSTANTIATE_TEST_SUITE_P(Links, CmDevices, each_link(), link_name);

std::string device_of(const rdma_cm_id* id) { return id->verbs ? id->verbs->device->name : "none"; }

// With the id's default PD, and CQs that librdmacm makes on the id's device.
void add_default_qp(rdma_cm_id* id) {
  ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
  require_zero(rdma_create_qp(id, nullptr, &attributes), "rdma_create_qp");
}

TEST_P(CmDevices, AWildcardListenerHearsEveryDevice) {
  CmSide server;
  CmSide client;
  server.listen(SocketAddress("0.0.0.0"));
  for (const auto& [address, name] : {std::pair("127.0.1.1", "mlx5_0"), {"127.0.2.1", "mlx5_1"}}) {
    rdma_conn_param terms = kUsualTerms;
    add_default_qp(client.resolve(SocketAddress(address)));
    ASSERT_EQ(rdma_connect(client.id, &terms), 0);
    server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(device_of(server.id), name);
    EXPECT_EQ(server.id->pd->context, server.id->verbs);
    add_default_qp(server.id);
    ASSERT_EQ(rdma_accept(server.id, &terms), 0);
    client.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.expect(RDMA_CM_EVENT_ESTABLISHED);

    ibv_send_wr write{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(client.id->qp, &write, &bad), 0);
    EXPECT_EQ(next_completion(client.id->send_cq), done(0));
  }
}

TEST(CmDevice, ComesFromTheBoundAddressOrTheNearestOne) {
  use_devices();
  CmSide side;
  int count = 0;
  rdma_free_devices(rdma_get_devices(&count));
  EXPECT_EQ(count, 2);
  ASSERT_EQ(rdma_bind_addr(side.make_id(), SocketAddress("127.0.2.1")), 0);
  EXPECT_EQ(device_of(side.id), "mlx5_1");
  ASSERT_EQ(rdma_resolve_addr(side.id, nullptr, SocketAddress("127.0.1.1"), 2000), 0);
  side.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_EQ(device_of(side.id), "mlx5_1");

  EXPECT_EQ(device_of(side.resolve(SocketAddress("127.0.2.2"))), "mlx5_1");
  EXPECT_EQ(host_of(rdma_get_local_addr(side.id)), "127.0.2.1");
  EXPECT_EQ(device_of(side.resolve(SocketAddress("127.0.1.2"))), "mlx5_0");
}

TEST(CmDevice, ARequestForAnAddressWithNoDeviceIsRejected) {
  use_devices();
  CmSide server;
  CmSide client;
  server.listen(SocketAddress("0.0.0.0"));
  client.connect(kUsualTerms, SocketAddress("127.0.1.2"));
  client.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_FALSE(server.has_event());
}

TEST(CmDevice, APortIsBoundOnEachDeviceOrOnAll) {
  use_devices();
  CmSide side;
  EXPECT_EQ(rdma_bind_addr(side.make_id(), SocketAddress("127.0.1.1")), 0);
  EXPECT_EQ(rdma_bind_addr(side.make_id(), SocketAddress("127.0.2.1")), 0);
  EXPECT_EQ(error_of(rdma_bind_addr(side.make_id(), SocketAddress("0.0.0.0"))), EADDRINUSE);
}

TEST(CmDevice, UsesTheRoceV2GidOfItsAddress) {
  setenv("HOSTVERBS_LIKE", "connectx", 1);
  CmSide server;
  CmSide client;
  server.listen();
  establish(server, client);
  EXPECT_EQ(attributes_of(client.id->qp).ah_attr.grh.sgid_index, 3);
  EXPECT_EQ(attributes_of(server.id->qp).ah_attr.grh.sgid_index, 3);
}

}  // namespace
}  // namespace hv::test
