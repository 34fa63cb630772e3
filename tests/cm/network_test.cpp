// What depends on the network namespace: the length of Unix sockets' queues, and link-local
// addresses. Each test makes its own.
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/un.h>

#include "support/cm.hpp"
#include "support/namespaces.hpp"

namespace hv::test {
namespace {

bool enter_network_with_queues_of(int datagrams) {
  return enter_own_network() &&
         write_file("/proc/sys/net/unix/max_dgram_qlen", std::to_string(datagrams));
}

// Each request carries its number. A QP is not needed for that.
void request(CmSide& client, uint32_t count) {
  for (uint32_t number = 0; number < count; ++number) {
    rdma_conn_param terms{.private_data = &number, .private_data_len = sizeof number};
    require_zero(rdma_connect(client.resolve(), &terms), "rdma_connect");
  }
}

void expect_in_order(CmSide& side, rdma_cm_event_type type, uint32_t count) {
  for (uint32_t number = 0; number < count; ++number)
    ASSERT_EQ(memcmp(side.expect(type).data.data(), &number, sizeof number), 0) << number;
}

// The kernel's default is 10, and systemd sets 512.
struct SocketQueues : testing::TestWithParam<int> {
  void SetUp() override {
    if (!enter_network_with_queues_of(GetParam())) GTEST_SKIP() << "no network namespaces";
  }
};

TEST_P(SocketQueues, AStoppedServerHoldsUpNoOther) {
  const SocketAddress other("127.0.0.1", kCmPort + 1);
  CmPeer stopped;
  CmPeer running;
  CmSide client;
  stopped.listen();
  running.listen(other);
  const Stopped meanwhile(stopped);
  // More than a socket's buffer holds.
  request(client, 400);
  client.connect(kUsualTerms, other);
  running.accept();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_ESTABLISHED).id, client.id);
}

// A message that was lost would come late, with its retransmission.
TEST_P(SocketQueues, ABurstLosesNoRequestAndNoAnswer) {
  if (on_the_wire()) GTEST_SKIP() << "a network may lose messages";
  constexpr uint32_t kCount = 1000;  // Within the backlog.
  CmPeer server;
  CmPeer client;
  server.listen();
  {
    const Stopped meanwhile(server);
    client([](CmSide& side) { request(side, kCount); });
  }
  server([](CmSide& side) { expect_in_order(side, RDMA_CM_EVENT_CONNECT_REQUEST, kCount); });
  {
    const Stopped meanwhile(client);
    server([](CmSide& side) {
      // Backwards, which is not the order in which the client would ask again.
      uint32_t number = 0;
      for (auto id = side.ids.rbegin(); id != side.ids.rend(); ++id) {
        if (*id == side.listener) continue;
        require_zero(rdma_reject(*id, &number, sizeof number), "rdma_reject");
        ++number;
      }
    });
  }
  client([](CmSide& side) { expect_in_order(side, RDMA_CM_EVENT_REJECTED, kCount); });
}

INSTANTIATE_TEST_SUITE_P(Of, SocketQueues, testing::Values(0, 10, 512),
                         testing::PrintToStringParamName());

// The servers share one UDP port, and the stopped one cannot say which of its sockets is its own.
TEST(Requests, FromAnotherHostGetPastAServerThatWasStoppedFirst) {
  if (!enter_own_network()) GTEST_SKIP() << "no network namespaces";
  setenv("HOSTVERBS_WIRE", "1", 1);
  const SocketAddress other("127.0.0.1", kCmPort + 1);
  CmPeer stopped;
  CmPeer running;
  setenv("HOSTVERBS_ADDRESS", "127.0.0.2", 1);
  CmSide client;
  stopped.listen();
  const Stopped meanwhile(stopped);
  running.listen(other);
  client.connect(kUsualTerms, other);
  running.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  running.expect(RDMA_CM_EVENT_ESTABLISHED);
}

// Each REQ and each REJ comes to either process's socket, at random.
TEST(Requests, ThatAreAbandonedEndAtAStoppedServerThatSharesTheUdpPort) {
  if (!enter_network_with_queues_of(512)) GTEST_SKIP() << "no network namespaces";
  setenv("HOSTVERBS_WIRE", "1", 1);
  constexpr int kCount = 20;
  CmPeer server;
  CmSide client;
  server.listen();
  {
    const Stopped meanwhile(server);
    for (int i = 0; i < kCount; ++i) {
      request(client, 1);
      client.destroy(client.id);
    }
  }
  server([](CmSide& side) {
    for (int rejected = 0; rejected < kCount;) {
      const CmEvent event = side.next();
      if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) continue;
      ASSERT_EQ(event.event, RDMA_CM_EVENT_REJECTED);
      ++rejected;
    }
  });
}

// Once its connection has ended, a copy would be taken for a new request.
TEST(Requests, ThatWaitForRoomAreWithdrawnWhenTheyEnd) {
  if (on_the_wire()) GTEST_SKIP() << "a network has no such queue";
  if (!enter_network_with_queues_of(0)) GTEST_SKIP() << "no network namespaces";
  CmPeer server;
  CmSide client;
  server.listen();
  {
    const Stopped meanwhile(server);
    request(client, 1);  // This fills the socket.
    request(client, 1);
    client.destroy(client.id);
    client.connect();
  }
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_CONNECT_REQUEST).param.conn.qp_num, client.id->qp->qp_num);
}

// The test holds the port before the server does, and so has a copy of the request.
TEST(Requests, ACopyThatComesAfterTimeWaitIsNoNewOne) {
  if (!enter_own_network()) GTEST_SKIP() << "no network namespaces";
  CmPeer server;
  CmPeer client;
  sockaddr_un name{.sun_family = AF_UNIX};
  const std::string text = "hostverbs/port/106/" + std::to_string(kCmPort) + "/127.0.0.1";
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 +
                                           text.copy(name.sun_path + 1, 64));
  const auto* port = reinterpret_cast<sockaddr*>(&name);
  const int holder = socket(AF_UNIX, SOCK_DGRAM, 0);
  ASSERT_EQ(bind(holder, port, size), 0);
  client.connect();
  std::array<char, 1024> copy{};
  const ssize_t length = recv(holder, copy.data(), copy.size(), 0);
  {
    const Stopped meanwhile(client);
    close(holder);
    server.listen();
  }
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server([](CmSide& side) {
    side.expect(RDMA_CM_EVENT_ESTABLISHED);
    require_zero(rdma_disconnect(side.id), "rdma_disconnect");
    side.expect(RDMA_CM_EVENT_DISCONNECTED);
    side.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
    side.destroy(side.id);
  });
  const int sender = socket(AF_UNIX, SOCK_DGRAM, 0);
  ASSERT_EQ(sendto(sender, copy.data(), length, 0, port, size), length);
  close(sender);
  EXPECT_FALSE(server([](CmSide& side) { return side.has_event(5 * kGlance); }));
}

constexpr uint32_t kLoopbackIndex = 1;

SocketAddress link_local(uint32_t scope) {
  const SocketAddress address("fe80::1");
  reinterpret_cast<sockaddr_in6&>(address.storage).sin6_scope_id = scope;
  return address;
}

std::array<uint32_t, 2> scopes_of(CmSide& side) {
  const rdma_addr& both = side.id->route.addr;
  return {both.src_sin6.sin6_scope_id, both.dst_sin6.sin6_scope_id};
}

struct LinkLocal : testing::Test {
  void SetUp() override {
    if (!enter_own_network()) GTEST_SKIP() << "no network namespaces";
    // The kernel's struct in6_ifreq.
    const struct {
      in6_addr address;
      uint32_t prefix_length;
      uint32_t interface;
    } added{reinterpret_cast<sockaddr_in6&>(link_local(0).storage).sin6_addr, 64, kLoopbackIndex};
    const int any = socket(AF_INET6, SOCK_DGRAM, 0);
    if (ioctl(any, SIOCSIFADDR, &added) != 0) GTEST_SKIP() << "no IPv6";
    // The kernel lets it be bound a moment later.
    ASSERT_TRUE(eventually(
        [&] { return bind(any, link_local(kLoopbackIndex), sizeof(sockaddr_in6)) == 0; }));
    close(any);
    unsetenv("HOSTVERBS_ADDRESS");
  }
};

TEST_F(LinkLocal, BothEndsOfAConnectionKeepTheScope) {
  CmPeer server;
  CmSide client;
  server.listen(SocketAddress("::"));
  client.connect(kUsualTerms, link_local(kLoopbackIndex));
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(host_of(rdma_get_local_addr(client.id)), "fe80::1");
  EXPECT_EQ(scopes_of(client), (std::array{kLoopbackIndex, kLoopbackIndex}));
  EXPECT_EQ(server(&scopes_of), (std::array{kLoopbackIndex, kLoopbackIndex}));
  server.post_receive();
  client.send(client.id->qp, 3);
  EXPECT_EQ(server.received(), 3U);
}

TEST_F(LinkLocal, AnAddressNeedsItsOwnScope) {
  CmSide side;
  EXPECT_EQ(error_of(rdma_bind_addr(side.make_id(), link_local(0))), EINVAL);
  EXPECT_EQ(error_of(rdma_bind_addr(side.id, link_local(77))), EADDRNOTAVAIL);
  ASSERT_EQ(rdma_resolve_addr(side.id, nullptr, link_local(77), 2000), 0);
  side.expect(RDMA_CM_EVENT_ADDR_ERROR);
  ASSERT_EQ(rdma_bind_addr(side.id, link_local(kLoopbackIndex)), 0);
  EXPECT_EQ(scopes_of(side)[0], kLoopbackIndex);
}

}  // namespace
}  // namespace hv::test
