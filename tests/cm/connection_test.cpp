// Connections, datagram lookups and multicast groups, between processes that behave.
#include <gtest/gtest.h>
#include <rdma/rdma_verbs.h>
#include <unistd.h>

#include <latch>
#include <thread>

#include "support/cm.hpp"

namespace hv::test {
namespace {

// At one address in the test and in its children.
constexpr auto kData = [] {
  std::array<uint8_t, 255> bytes{};
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<uint8_t>(i + 1);
  return bytes;
}();

rdma_conn_param with_data(int size) {
  rdma_conn_param terms = kUsualTerms;
  terms.private_data = kData.data();
  terms.private_data_len = static_cast<uint8_t>(size);
  return terms;
}

void expect_data(const CmEvent& event, int sent, int padded) {
  std::array<uint8_t, 256> wanted{};
  std::copy_n(kData.begin(), sent, wanted.begin());
  EXPECT_EQ(event.param.conn.private_data_len, padded);
  EXPECT_TRUE(event.data == wanted);
}

void expect_traffic(CmPeer& peer, CmSide& side) {
  peer.post_receive();
  side.post_receive(side.id->qp);
  side.send(side.id->qp, 1);
  EXPECT_EQ(peer.received(), 1U);
  peer([](CmSide& other) { other.send(other.id->qp, 2); });
  EXPECT_EQ(side.received(), 2U);
}

void expect_connection(const char* listening, const char* host) {
  CmPeer server;
  CmSide client;
  server.listen(SocketAddress(listening));
  client.connect(kUsualTerms, SocketAddress(host));
  server([host, port = rdma_get_src_port(client.id)](CmSide& side) {
    EXPECT_EQ(side.accept().listen_id, side.listener);
    EXPECT_EQ(side.id->context, side.listener->context);
    EXPECT_EQ(host_of(rdma_get_local_addr(side.id)), host);
    EXPECT_EQ(host_of(rdma_get_peer_addr(side.id)), host);
    EXPECT_EQ(ntohs(rdma_get_src_port(side.id)), kCmPort);
    EXPECT_EQ(rdma_get_dst_port(side.id), port);
  });
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  expect_traffic(server, client);
}

TEST(Connection, OverIpv4) { expect_connection("127.0.0.1", "127.0.0.1"); }
TEST(Connection, ToTheIpv4Wildcard) { expect_connection("0.0.0.0", "127.0.0.1"); }
TEST(Connection, OverIpv4ToTheIpv6Wildcard) { expect_connection("::", "127.0.0.1"); }

TEST(Connection, OverIpv6) {
  const int probe = socket(AF_INET6, SOCK_DGRAM, 0);
  const bool present = bind(probe, SocketAddress("::1", 0), sizeof(sockaddr_in6)) == 0;
  close(probe);
  if (!present) GTEST_SKIP() << "this host has no ::1";
  setenv("HOSTVERBS_ADDRESS", "::1", 1);
  expect_connection("::1", "::1");
  expect_connection("::", "::1");
}

TEST(Connection, DisconnectingTellsBothAndFlushesTheQp) {
  CmPeer server;
  CmSide client;
  server.listen();
  establish(server, client);
  client.post_receive(client.id->qp);
  ASSERT_EQ(rdma_disconnect(client.id), 0);
  EXPECT_EQ(next_completion(client.recv_cq), flushed(0));
  // The server's program has done nothing yet.
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
  server([](CmSide& side) {
    side.expect(RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(rdma_disconnect(side.id), 0);
    EXPECT_EQ(state_of(side.id->qp), IBV_QPS_ERR);
  });
  client.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  server.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
}

TEST(Connection, DisconnectingAListenerDoesNothing) {
  CmPeer client;
  CmSide server;
  // librdmacm refuses one that has no device.
  server.listen(SocketAddress("0.0.0.0", 0));
  EXPECT_EQ(error_of(rdma_disconnect(server.listener)), EINVAL);
  server.listen();
  EXPECT_EQ(rdma_disconnect(server.listener), 0);
  establish(server, client);
}

TEST(Connection, DestroyingAnIdDisconnects) {
  CmPeer server;
  CmSide client;
  server.listen();
  establish(server, client);
  client.destroy(client.id);
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
}

TEST(Connection, ARequestOutlivesItsListener) {
  CmPeer client;
  CmSide server;
  server.listen();
  client.connect();
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  server.destroy(server.listener);
  // Long enough for the client to give up, if it found no port.
  EXPECT_FALSE(client([](CmSide& side) { return side.has_event(30 * kGlance); }));
  server.add_qp();
  ASSERT_EQ(rdma_accept(server.id, nullptr), 0);
  rdma_cm_id* accepted = server.id;
  // The port is free from that moment.
  server.listen();
  server.id = accepted;
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  expect_traffic(client, server);
}

TEST(Connection, WithQpsThatTheProgramOwns) {
  const auto ready = [](rdma_cm_id* id, ibv_qp* qp) {
    for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
      ibv_qp_attr attributes{.qp_state = state};
      int mask = 0;
      require_zero(rdma_init_qp_attr(id, &attributes, &mask), "rdma_init_qp_attr");
      require_zero(ibv_modify_qp(qp, &attributes, mask), "ibv_modify_qp");
    }
  };
  CmPeer server;
  CmSide client;
  server.listen();
  ibv_qp_init_attr init = client.qp_init_attributes();
  const Owned<ibv_qp> qp = own(ibv_create_qp(client.pd, &init));
  ibv_qp_attr early{.qp_state = IBV_QPS_RTR};
  int mask = 0;
  EXPECT_EQ(error_of(rdma_init_qp_attr(client.resolve(), &early, &mask)), EINVAL);
  rdma_conn_param terms = kUsualTerms;
  terms.qp_num = qp->qp_num;
  ASSERT_EQ(rdma_connect(client.id, &terms), 0);

  ibv_qp* theirs = server([ready](CmSide& side) {
    side.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    ibv_qp_init_attr attributes = side.qp_init_attributes();
    ibv_qp* made = keep(own(ibv_create_qp(side.pd, &attributes)));
    ready(side.id, made);
    side.post_receive(made);
    rdma_conn_param answer = kUsualTerms;
    answer.qp_num = made->qp_num;
    EXPECT_EQ(rdma_accept(side.id, &answer), 0);
    return made;
  });
  const CmEvent response = client.expect(RDMA_CM_EVENT_CONNECT_RESPONSE);
  EXPECT_EQ(response.param.conn.qp_num, server.call([theirs] { return theirs->qp_num; }));
  ready(client.id, qp);
  EXPECT_FALSE(server([](CmSide& side) { return side.has_event(); }));
  ASSERT_EQ(rdma_establish(client.id), 0);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  client.send(qp, 5);
  EXPECT_EQ(server.received(), 5U);
}

TEST(Connection, NotifyStandsForTheLastMessage) {
  CmPeer client;
  CmSide server;
  server.listen();
  client.connect();
  server.accept();
  EXPECT_EQ(error_of(rdma_notify(server.id, IBV_EVENT_QP_FATAL)), EINVAL);
  ASSERT_EQ(rdma_notify(server.id, IBV_EVENT_COMM_EST), 0);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(error_of(rdma_notify(server.id, IBV_EVENT_COMM_EST)), EISCONN);
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_FALSE(server.has_event());
}

TEST(Terms, DepthsAndRetryCountsReachTheQps) {
  const auto terms_of = [](CmSide& side) {
    const ibv_qp_attr qp = attributes_of(side.id->qp);
    return std::array<int, 4>{qp.max_dest_rd_atomic, qp.max_rd_atomic, qp.retry_cnt, qp.rnr_retry};
  };
  CmPeer server;
  CmSide client;
  server.listen();
  client.connect(
      {.responder_resources = 5, .initiator_depth = 9, .retry_count = 3, .rnr_retry_count = 15});
  const rdma_conn_param asked =
      server.accept({.responder_resources = 4, .initiator_depth = 2, .rnr_retry_count = 6})
          .param.conn;
  EXPECT_EQ(asked.responder_resources, 9);
  EXPECT_EQ(asked.initiator_depth, 5);
  EXPECT_EQ(asked.qp_num, client.id->qp->qp_num);
  const rdma_conn_param granted = client.expect(RDMA_CM_EVENT_ESTABLISHED).param.conn;
  EXPECT_EQ(granted.responder_resources, 2);
  EXPECT_EQ(granted.initiator_depth, 4);
  // Each side names its peer's RNR retries, and the client both sides' other retries.
  EXPECT_EQ(terms_of(client), (std::array{2, 4, 3, 6}));
  EXPECT_EQ(server(terms_of), (std::array{4, 2, 3, 7}));
}

TEST(Terms, DepthsGoUpToTheDevicesLimit) {
  CmPeer server;
  CmSide client;
  server.listen();
  const int most = limits_of(client.pd->context).max_qp_rd_atom;
  rdma_conn_param terms{.responder_resources = static_cast<uint8_t>(most + 1)};
  EXPECT_EQ(error_of(rdma_connect(client.resolve(), &terms)), EINVAL);
  terms = {.responder_resources = RDMA_MAX_RESP_RES, .initiator_depth = 3};
  client.connect(terms);
  server.accept({.responder_resources = RDMA_MAX_RESP_RES, .initiator_depth = RDMA_MAX_INIT_DEPTH});
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  EXPECT_EQ(attributes_of(client.id->qp).max_dest_rd_atomic, most);
  EXPECT_EQ(attributes_of(client.id->qp).max_rd_atomic, 3);
}

// Sends the most that fits, after one byte more was refused; and then a few bytes.
void expect_private_data(rdma_port_space space, int asking, int answering) {
  CmPeer server(space);
  CmSide client(space);
  server.listen();
  for (const bool full : {true, false}) {
    rdma_conn_param excess = with_data(asking + 1);
    EXPECT_EQ(error_of(rdma_connect(client.resolve(), &excess)), EINVAL);
    client.connect(with_data(full ? asking : 3));
    expect_data(server.expect(RDMA_CM_EVENT_CONNECT_REQUEST), full ? asking : 3, asking);
    server([answering, full](CmSide& side) {
      side.add_qp();
      rdma_conn_param terms = with_data(answering + 1);
      EXPECT_EQ(error_of(rdma_accept(side.id, &terms)), EINVAL);
      terms = with_data(full ? answering : 5);
      EXPECT_EQ(rdma_accept(side.id, &terms), 0);
    });
    expect_data(client.expect(RDMA_CM_EVENT_ESTABLISHED), full ? answering : 5, answering);
    if (!is_datagram(space)) server.expect(RDMA_CM_EVENT_ESTABLISHED);
  }
}

TEST(PrivateData, OfAConnection) { expect_private_data(RDMA_PS_TCP, 56, 196); }
TEST(PrivateData, OfALookup) { expect_private_data(RDMA_PS_UDP, 180, 136); }
TEST(PrivateData, OfAConnectionInTheIbSpace) { expect_private_data(RDMA_PS_IB, 56, 196); }
TEST(PrivateData, OfALookupInTheIpoibSpace) { expect_private_data(RDMA_PS_IPOIB, 180, 136); }

TEST(PrivateData, ThatIsNullIsNoneWhateverItsLength) {
  constexpr rdma_conn_param kNull{.private_data_len = 255};
  CmPeer server;
  CmSide client;
  server.listen();
  client.connect(kNull);
  expect_data(server.accept(kNull), 0, 56);
  expect_data(client.expect(RDMA_CM_EVENT_ESTABLISHED), 0, 196);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  client.connect();
  server([](CmSide& side) {
    EXPECT_EQ(rdma_reject(side.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, nullptr, 255), 0);
  });
  expect_data(client.expect(RDMA_CM_EVENT_REJECTED), 0, 148);
}

TEST(Rejection, OfOnesOwnRequestCancelsIt) {
  CmPeer server;
  CmSide client;
  server.listen();
  client.connect();
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  ASSERT_EQ(rdma_reject(client.id, kData.data(), 7), 0);
  EXPECT_EQ(error_of(rdma_reject(client.id, nullptr, 0)), EINVAL);
  // On the wire the server's process may hear of it only in answer to its REP.
  server([](CmSide& side) {
    side.add_qp();
    rdma_accept(side.id, nullptr);
  });
  const CmEvent event = server.expect(RDMA_CM_EVENT_REJECTED);
  if (!on_the_wire()) expect_data(event, 7, 148);
  EXPECT_FALSE(client.has_event());
}

TEST(Rejection, OfAReplyThatIsNotYetFetchedEstablishesNothing) {
  CmPeer server;
  CmSide client;
  server.listen();
  client.connect();
  server.accept();
  ASSERT_TRUE(client.has_event(kDeadline));
  ASSERT_EQ(rdma_reject(client.id, nullptr, 0), 0);
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_REJECTED).status, 28);
  client.expect(RDMA_CM_EVENT_CONNECT_ERROR);
}

TEST(Rejection, AfterAcceptingReachesTheClient) {
  CmPeer client;
  CmSide server;
  server.listen();
  client.connect();
  server.accept();
  ASSERT_EQ(rdma_reject(server.id, kData.data(), 9), 0);
  // The client finds the REP first, unless the REJ has overtaken it on the wire.
  const CmEvent event = client([](CmSide& side) {
    const CmEvent first = side.next();
    return first.event == RDMA_CM_EVENT_ESTABLISHED ? side.next() : first;
  });
  EXPECT_EQ(event.event, RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(event.status, 28);
  expect_data(event, 9, 148);
  EXPECT_FALSE(server.has_event(3 * kGlance));
}

TEST(ASlowAllocator, StallsNoConnection) {
  CmPeer client;
  CmSide server;
  server.listen();
  struct Latches {
    std::latch entered{1};
    std::latch released{1};
  } latches;
  ibv_parent_domain_init_attr attr{
      .pd = server.pd,
      .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT,
      .alloc =
          [](ibv_pd*, void* context, size_t, size_t, uint64_t) {
            static_cast<Latches*>(context)->entered.count_down();
            static_cast<Latches*>(context)->released.wait();
            return IBV_ALLOCATOR_USE_DEFAULT;
          },
      .free = [](ibv_pd*, void*, void*, uint64_t) {},
      .pd_context = &latches};
  const Owned<ibv_pd> domain = own(ibv_alloc_parent_domain(server.pd->context, &attr));
  const Owned<ibv_cq> cq = own(ibv_create_cq(domain->context, 1, nullptr, nullptr, 0));
  const std::jthread slow([&] {
    ibv_qp_init_attr init{.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
    EXPECT_EQ(refusal(ibv_create_qp(domain, &init)), 0);
  });
  latches.entered.wait();
  client.connect();
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  latches.released.count_down();
}

TEST(Rejection, IsTooLateOnceEstablished) {
  CmPeer server;
  CmSide client;
  server.listen();
  establish(server, client);
  EXPECT_EQ(error_of(rdma_reject(client.id, nullptr, 0)), EINVAL);
  expect_traffic(server, client);
}

TEST(Rejection, CarriesPrivateDataAndFailsTheQp) {
  CmPeer server;
  CmSide client;
  server.listen();
  client.connect();
  server([](CmSide& side) {
    side.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
    EXPECT_EQ(error_of(rdma_reject(side.id, kData.data(), 149)), EINVAL);
    EXPECT_EQ(rdma_reject(side.id, kData.data(), 100), 0);
  });
  const CmEvent event = client.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(event.status, 28);
  expect_data(event, 100, 148);
  EXPECT_EQ(state_of(client.id->qp), IBV_QPS_ERR);
}

TEST(Rejection, WhenNobodyListens) {
  CmPeer server;
  CmSide client;
  client.connect();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
  server([](CmSide& side) { EXPECT_EQ(rdma_bind_addr(side.make_id(), SocketAddress()), 0); });
  client.connect();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST(Rejection, WhenAListenerIsDestroyedWithRequestsUnfetched) {
  CmPeer client;
  CmSide server;
  server.listen();
  client.connect();
  ASSERT_TRUE(server.has_event(kDeadline));
  server.destroy(server.listener);
  client.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_FALSE(server.has_event());
}

TEST(Rejection, WhenTheClientHasGivenUp) {
  CmPeer client;
  CmSide server;
  server.listen();
  client.connect();
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  client([](CmSide& side) { side.destroy(side.id); });
  server.add_qp();
  // Whether this is too late depends on how fast the news travels.
  rdma_accept(server.id, nullptr);
  server.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(state_of(server.id->qp), IBV_QPS_ERR);
}

rdma_cm_id* make_endpoint(int flags) {
  const rdma_addrinfo hints{.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* where = nullptr;
  require_zero(rdma_getaddrinfo("127.0.0.1", std::to_string(kCmPort).c_str(), &hints, &where),
               "rdma_getaddrinfo");
  ibv_qp_init_attr attributes{.cap = {1, 1, 1, 1, 16}, .sq_sig_all = 1};
  rdma_cm_id* id = nullptr;
  require_zero(rdma_create_ep(&id, where, nullptr, &attributes), "rdma_create_ep");
  rdma_freeaddrinfo(where);
  return id;
}

TEST(Synchronous, EndpointsWorkWithTheHeadersHelpers) {
  Process server;
  rdma_cm_id* listener = server.call([] {
    rdma_cm_id* id = make_endpoint(RAI_PASSIVE);
    EXPECT_EQ(rdma_listen(id, 0), 0);
    return id;
  });
  server.start([listener] {
    rdma_cm_id* id = nullptr;
    ASSERT_EQ(rdma_get_request(listener, &id), 0);
    EXPECT_EQ(id->event->event, RDMA_CM_EVENT_CONNECT_REQUEST);
    uint64_t word = 0;
    Owned<ibv_mr> mr = own(rdma_reg_msgs(id, &word, sizeof word));
    ASSERT_EQ(rdma_post_recv(id, nullptr, &word, sizeof word, mr), 0);
    ASSERT_EQ(rdma_accept(id, nullptr), 0);
    ibv_wc completion{};
    ASSERT_EQ(rdma_get_recv_comp(id, &completion), 1);
    EXPECT_EQ(word, 42U);
    EXPECT_EQ(rdma_disconnect(id), 0);
    rdma_destroy_ep(id);
    rdma_destroy_ep(listener);
  });
  rdma_cm_id* id = make_endpoint(0);
  ASSERT_EQ(rdma_connect(id, nullptr), 0);
  EXPECT_EQ(id->event->event, RDMA_CM_EVENT_ESTABLISHED);
  uint64_t word = 42;
  ASSERT_EQ(rdma_post_send(id, nullptr, &word, sizeof word, nullptr, IBV_SEND_INLINE), 0);
  ibv_wc completion{};
  ASSERT_EQ(rdma_get_send_comp(id, &completion), 1);
  EXPECT_EQ(completion, done(0));
  EXPECT_EQ(rdma_disconnect(id), 0);
  EXPECT_EQ(id->event->event, RDMA_CM_EVENT_DISCONNECTED);
  rdma_destroy_ep(id);
  server.result();
}

TEST(Synchronous, ARejectionIsConnectionRefused) {
  rdma_cm_id* id = make_endpoint(0);
  EXPECT_EQ(error_of(rdma_connect(id, nullptr)), ECONNREFUSED);
  EXPECT_EQ(id->event->event, RDMA_CM_EVENT_REJECTED);
  rdma_destroy_ep(id);
}

TEST(Lookup, GivesWhatADatagramNeeds) {
  CmPeer server(RDMA_PS_UDP);
  CmSide client(RDMA_PS_UDP);
  server.listen();
  client.connect();
  EXPECT_EQ(state_of(client.id->qp), IBV_QPS_RTS);
  server.accept();
  server.post_receive();
  const rdma_ud_param to = client.expect(RDMA_CM_EVENT_ESTABLISHED).param.ud;
  EXPECT_EQ(to.qkey, uint32_t{RDMA_UDP_QKEY});
  client.send(client.id->qp, 7, &to);
  EXPECT_EQ(server.received(), 7U);
}

TEST(Lookup, DisconnectingOnlyFailsTheQp) {
  CmPeer server(RDMA_PS_UDP);
  CmSide client(RDMA_PS_UDP);
  server.listen();
  EXPECT_EQ(error_of(rdma_disconnect(client.resolve())), EINVAL);
  client.connect();
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  const auto disconnect = [](CmSide& side) {
    EXPECT_EQ(rdma_disconnect(side.id), 0);
    EXPECT_EQ(state_of(side.id->qp), IBV_QPS_ERR);
    EXPECT_FALSE(side.has_event());
  };
  server(disconnect);
  // A synchronous id has no event to wait for.
  ASSERT_EQ(rdma_migrate_id(client.id, nullptr), 0);
  disconnect(client);
}

TEST(Lookup, ThatFailsIsUnreachable) {
  CmPeer server(RDMA_PS_UDP);
  CmSide client(RDMA_PS_UDP);
  client.connect();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE).status, 1);
  server.listen();
  client.connect();
  server([](CmSide& side) {
    EXPECT_EQ(rdma_reject(side.expect(RDMA_CM_EVENT_CONNECT_REQUEST).id, nullptr, 0), 0);
  });
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE).status, 2);
}

// Each test has its own groups, as it has its own port.
SocketAddress group(int which = 0) {
  const std::string host = "239." + std::to_string(which) + "." + std::to_string(kCmPort / 256) +
                           "." + std::to_string(kCmPort % 256);
  return SocketAddress(host.c_str(), 0);
}

void prepare_member(CmSide& side) {
  require_zero(rdma_bind_addr(side.make_id(), SocketAddress("127.0.0.1", 0)), "rdma_bind_addr");
  side.add_qp();
  for (int i = 0; i < 2; ++i) side.post_receive(side.id->qp);
}

rdma_ud_param join(CmSide& side, int which, uint32_t flags = RDMA_MC_JOIN_FLAG_FULLMEMBER) {
  prepare_member(side);
  const SocketAddress address = group(which);
  rdma_cm_join_mc_attr_ex attributes{RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
                                     flags, address};
  require_zero(rdma_join_multicast_ex(side.id, &attributes, &side), "rdma_join_multicast_ex");
  return side.expect(RDMA_CM_EVENT_MULTICAST_JOIN).param.ud;
}

bool receives_nothing(CmSide& side) { return stays_empty(side.recv_cq); }

TEST(Multicast, ReachesEachFullMemberOnceUntilItLeaves) {
  CmPeer staying(RDMA_PS_UDP);
  CmPeer leaving(RDMA_PS_UDP);
  CmPeer outsider(RDMA_PS_UDP);
  CmSide sender(RDMA_PS_UDP);
  staying([](CmSide& side) { join(side, 0); });
  const rdma_ud_param to = join(sender, 0, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
  EXPECT_EQ(to.private_data, &sender);
  leaving([](CmSide& side) { join(side, 0); });
  outsider([](CmSide& side) { join(side, 1); });

  sender.send(sender.id->qp, 1, &to);
  EXPECT_EQ(staying.received(), 1U);
  EXPECT_EQ(leaving.received(), 1U);
  leaving([](CmSide& side) { EXPECT_EQ(rdma_leave_multicast(side.id, group()), 0); });
  sender.send(sender.id->qp, 2, &to);
  EXPECT_EQ(staying.received(), 2U);
  EXPECT_TRUE(leaving(&receives_nothing));
  EXPECT_TRUE(outsider(&receives_nothing));
  EXPECT_TRUE(receives_nothing(sender));
}

TEST(Multicast, WorksWithoutJoining) {
  CmPeer member(RDMA_PS_UDP);
  CmSide sender(RDMA_PS_UDP);
  const ibv_gid gid{
      {0xff, 0x0e, static_cast<uint8_t>(kCmPort / 256), static_cast<uint8_t>(kCmPort)}};
  member([gid](CmSide& side) {
    prepare_member(side);
    for (int i = 0; i < 2; ++i) EXPECT_EQ(ibv_attach_mcast(side.id->qp, &gid, 0), 0);
  });
  prepare_member(sender);
  const rdma_ud_param to{.ah_attr = {.grh = {.dgid = gid}, .is_global = 1, .port_num = 1},
                         .qp_num = 0xffffff,
                         .qkey = RDMA_UDP_QKEY};
  sender.send(sender.id->qp, 3, &to);
  member([gid](CmSide& side) {
    EXPECT_EQ(side.received(), 3U);
    EXPECT_TRUE(receives_nothing(side));
    EXPECT_EQ(ibv_destroy_qp(side.id->qp), EBUSY);
    EXPECT_EQ(ibv_detach_mcast(side.id->qp, &gid, 0), 0);
    EXPECT_EQ(ibv_detach_mcast(side.id->qp, &gid, 0), EINVAL);
  });
}

TEST(Multicast, BadJoinsAreRefused) {
  CmSide side(RDMA_PS_UDP);
  EXPECT_EQ(error_of(rdma_join_multicast(side.make_id(), group(), nullptr)), EINVAL);
  const ibv_gid gid = join(side, 0).ah_attr.grh.dgid;
  EXPECT_EQ(error_of(rdma_join_multicast(side.id, group(), nullptr)), EADDRINUSE);
  EXPECT_EQ(error_of(rdma_join_multicast(side.id, SocketAddress(), nullptr)), EINVAL);
  EXPECT_EQ(error_of(rdma_leave_multicast(side.id, group(1))), EADDRNOTAVAIL);
  CmSide connected;
  connected.resolve();
  connected.add_qp();
  EXPECT_EQ(ibv_attach_mcast(connected.id->qp, &gid, 0), EINVAL);
}

}  // namespace
}  // namespace hv::test
