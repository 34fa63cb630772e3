// An id before it connects: its events, addresses, ports and options.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <netdb.h>
#include <rdma/rsocket.h>
#include <unistd.h>

#include <atomic>

#include "support/cm.hpp"

namespace hv::test {
namespace {

int bind_new(CmSide& side, const char* host, uint16_t port = kCmPort) {
  return error_of(rdma_bind_addr(side.make_id(), SocketAddress(host, port)));
}

template <class Value>
int set_option(rdma_cm_id* id, int name, Value value) {
  return error_of(rdma_set_option(id, RDMA_OPTION_ID, name, &value, sizeof value));
}

void start_resolving(rdma_cm_id* id) {
  require_zero(rdma_resolve_addr(id, nullptr, SocketAddress(), 2000), "rdma_resolve_addr");
}

// Whether `call` waits until the event that the id has raised is acknowledged.
template <class Call>
bool awaits_acknowledgement(rdma_cm_id* id, Call call) {
  start_resolving(id);
  rdma_cm_event* event = nullptr;
  require_zero(rdma_get_cm_event(id->channel, &event), "rdma_get_cm_event");
  std::atomic<bool> returned = false;
  std::thread caller([&] {
    call();
    returned = true;
  });
  std::this_thread::sleep_for(kGlance);
  const bool waited = !returned;
  rdma_ack_cm_event(event);
  caller.join();
  return waited;
}

TEST(Events, TheDescriptorIsReadableJustWhenOneWaits) {
  CmSide side;
  ASSERT_EQ(fcntl(side.channel->fd, F_SETFL, O_NONBLOCK), 0);
  rdma_cm_event* none = nullptr;
  EXPECT_EQ(error_of(rdma_get_cm_event(side.channel, &none)), EAGAIN);
  EXPECT_FALSE(side.has_event());

  start_resolving(side.make_id());
  const CmEvent event = side.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_EQ(event.id, side.id);
  EXPECT_EQ(event.id->context, &side);
  EXPECT_EQ(event.status, 0);
  EXPECT_FALSE(side.has_event());

  ASSERT_EQ(rdma_resolve_route(side.id, 2000), 0);
  ASSERT_TRUE(side.has_event(kDeadline));
  side.destroy(side.id);
  EXPECT_FALSE(side.has_event());
}

TEST(Events, DestroyingAnIdWaitsForItsAcknowledgements) {
  CmSide side;
  rdma_cm_id* id = side.make_id();
  EXPECT_TRUE(awaits_acknowledgement(id, [&] { side.destroy(id); }));
}

TEST(Events, MigrationWaitsForAcknowledgements) {
  CmSide other;
  CmSide side;
  rdma_cm_id* id = side.make_id();
  EXPECT_TRUE(awaits_acknowledgement(id, [&] { rdma_migrate_id(id, other.channel); }));
  EXPECT_EQ(id->channel, other.channel);
}

TEST(Events, MigrationMovesTheQueuedOnesOfThatIdInOrder) {
  CmSide other;
  CmSide side;
  rdma_cm_id* staying = side.make_id();
  rdma_cm_id* moving = side.make_id();
  start_resolving(moving);
  start_resolving(staying);
  ASSERT_EQ(rdma_resolve_route(moving, 2000), 0);
  ASSERT_EQ(rdma_migrate_id(moving, other.channel), 0);
  EXPECT_EQ(other.expect(RDMA_CM_EVENT_ADDR_RESOLVED).id, moving);
  EXPECT_EQ(other.expect(RDMA_CM_EVENT_ROUTE_RESOLVED).id, moving);
  EXPECT_EQ(side.expect(RDMA_CM_EVENT_ADDR_RESOLVED).id, staying);
  EXPECT_FALSE(side.has_event());
}

TEST(Events, MigrationToNoChannelMakesAnIdSynchronous) {
  CmSide side;
  ASSERT_EQ(rdma_migrate_id(side.make_id(), nullptr), 0);
  EXPECT_EQ(error_of(rdma_migrate_id(side.id, nullptr)), EINVAL);
  start_resolving(side.id);
  ASSERT_NE(side.id->event, nullptr);
  EXPECT_EQ(side.id->event->event, RDMA_CM_EVENT_ADDR_RESOLVED);
  EXPECT_FALSE(side.has_event());
}

// The sanitizers see a call that touches the id after it has raised the event.
TEST(Events, TheThreadThatFetchesOneMayDestroyItsIdAtOnce) {
  constexpr int kIds = 500;
  CmSide side;
  std::thread fetcher([&] {
    for (int i = 0; i < kIds; ++i) EXPECT_EQ(rdma_destroy_id(next_cm_event(side.channel).id), 0);
  });
  for (int i = 0; i < kIds; ++i) {
    rdma_cm_id* id = nullptr;
    EXPECT_EQ(rdma_create_id(side.channel, &id, nullptr, RDMA_PS_TCP), 0);
    start_resolving(id);
  }
  fetcher.join();
}

TEST(Events, AWaiterOnADestroyedChannelWaitsUntilItIsCancelled) {
  rdma_event_channel* channel = rdma_create_event_channel();
  const auto wait = [](void* argument) -> void* {
    rdma_cm_event* event = nullptr;
    rdma_get_cm_event(static_cast<rdma_event_channel*>(argument), &event);
    return nullptr;
  };
  pthread_t waiter{};
  ASSERT_EQ(pthread_create(&waiter, nullptr, wait, channel), 0);
  std::this_thread::sleep_for(kGlance);
  rdma_destroy_event_channel(channel);
  std::this_thread::sleep_for(kGlance);
  pthread_cancel(waiter);
  void* result = nullptr;
  pthread_join(waiter, &result);
  EXPECT_EQ(result, PTHREAD_CANCELED);
}

TEST(Ids, CallsOutOfOrderOrWithoutArgumentsAreRefused) {
  CmSide side;
  rdma_cm_id* id = side.make_id();
  rdma_conn_param terms = kUsualTerms;
  ibv_qp_init_attr attributes = side.qp_init_attributes();
  EXPECT_EQ(error_of(rdma_resolve_route(id, 2000)), EINVAL);
  EXPECT_EQ(error_of(rdma_create_qp(id, side.pd, &attributes)), EINVAL);
  EXPECT_EQ(error_of(rdma_connect(id, &terms)), EINVAL);
  EXPECT_EQ(error_of(rdma_accept(id, &terms)), EINVAL);
  EXPECT_EQ(error_of(rdma_reject(id, nullptr, 0)), EINVAL);
  EXPECT_EQ(error_of(rdma_establish(id)), EINVAL);
  EXPECT_EQ(error_of(rdma_disconnect(id)), EINVAL);
  EXPECT_EQ(error_of(rdma_get_request(id, &id)), EINVAL);
  EXPECT_EQ(error_of(rdma_bind_addr(id, nullptr)), EINVAL);
  EXPECT_EQ(error_of(rdma_ack_cm_event(nullptr)), EINVAL);
  EXPECT_EQ(error_of(rdma_create_id(side.channel, &id, nullptr, rdma_port_space{})), EINVAL);
  ASSERT_EQ(rdma_bind_addr(id, SocketAddress()), 0);
  EXPECT_EQ(error_of(rdma_bind_addr(id, SocketAddress())), EINVAL);
  EXPECT_EQ(error_of(rdma_connect(side.resolve(), nullptr)), EINVAL);
}

TEST(Ids, AForkedChildRefusesItsParentsAndMakesItsOwn) {
  CmSide side;
  side.listen();
  CmPeer child;
  child.call([id = side.listener, channel = side.channel] {
    rdma_cm_event* event = nullptr;
    EXPECT_EQ(error_of(rdma_get_cm_event(channel, &event)), EINVAL);
    EXPECT_EQ(error_of(rdma_destroy_id(id)), EINVAL);
  });
  establish(side, child);
  // The child does not keep the port bound.
  side.destroy(side.listener);
  EXPECT_EQ(bind_new(side, "127.0.0.1"), 0);
}

TEST(Addresses, OnlyASpecificOneGivesTheIdItsDevice) {
  CmSide side;
  ASSERT_EQ(bind_new(side, "0.0.0.0", 0), 0);
  EXPECT_EQ(side.id->verbs, nullptr);
  ASSERT_EQ(bind_new(side, "127.0.0.1", 0), 0);
  EXPECT_EQ(side.id->verbs, side.pd->context);
  EXPECT_EQ(side.id->port_num, 1);
  EXPECT_NE(side.id->pd, nullptr);

  rdma_cm_id* resolved = side.resolve();
  EXPECT_EQ(resolved->verbs, side.pd->context);
  EXPECT_EQ(host_of(rdma_get_local_addr(resolved)), "127.0.0.1");
  EXPECT_EQ(ntohs(rdma_get_dst_port(resolved)), kCmPort);
  EXPECT_EQ(resolved->route.num_paths, 1);
}

TEST(Addresses, LoopbackCanBeBoundWithoutAGid) {
  CmSide side;
  ASSERT_EQ(bind_new(side, "::1"), 0);
  EXPECT_EQ(side.id->verbs, nullptr);
  EXPECT_EQ(bind_new(side, "::1"), EADDRINUSE);
}

// The device has only 127.0.0.1 here, and the other address is reserved for documentation.
TEST(Addresses, OneThatIsNotOursIsRefused) {
  CmSide side;
  EXPECT_EQ(bind_new(side, "203.0.113.77"), EADDRNOTAVAIL);
  EXPECT_EQ(
      error_of(rdma_resolve_addr(side.id, SocketAddress("203.0.113.77", 0), SocketAddress(), 2000)),
      EADDRNOTAVAIL);
  ASSERT_EQ(rdma_resolve_addr(side.id, nullptr, SocketAddress("::1"), 2000), 0);
  EXPECT_LT(side.expect(RDMA_CM_EVENT_ADDR_ERROR).status, 0);
  // The id is as good as before.
  start_resolving(side.id);
  side.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
}

TEST(Addresses, GetaddrinfoFillsInTheSideAndTheTypes) {
  rdma_addrinfo* found = nullptr;
  ASSERT_EQ(rdma_getaddrinfo("127.0.0.1", "7471", nullptr, &found), 0);
  EXPECT_EQ(memcmp(found->ai_dst_addr, SocketAddress("127.0.0.1", 7471), sizeof(sockaddr_in)), 0);
  EXPECT_EQ(found->ai_src_addr, nullptr);
  EXPECT_EQ(found->ai_qp_type, IBV_QPT_RC);
  EXPECT_EQ(found->ai_port_space, RDMA_PS_TCP);
  rdma_freeaddrinfo(found);

  const rdma_addrinfo passive{.ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_UDP};
  ASSERT_EQ(rdma_getaddrinfo("::1", "7471", &passive, &found), 0);
  EXPECT_EQ(host_of(found->ai_src_addr), "::1");
  EXPECT_EQ(found->ai_family, AF_INET6);
  EXPECT_EQ(found->ai_dst_addr, nullptr);
  EXPECT_EQ(found->ai_qp_type, IBV_QPT_UD);
  rdma_freeaddrinfo(found);

  const SocketAddress address;
  const rdma_addrinfo given{.ai_dst_len = sizeof(sockaddr_in), .ai_dst_addr = address};
  ASSERT_EQ(rdma_getaddrinfo(nullptr, nullptr, &given, &found), 0);
  EXPECT_EQ(host_of(found->ai_dst_addr), "127.0.0.1");
  rdma_freeaddrinfo(found);

  const rdma_addrinfo numeric{.ai_flags = RAI_NUMERICHOST};
  EXPECT_EQ(rdma_getaddrinfo("no number", "1", &numeric, &found), EAI_NONAME);
  EXPECT_EQ(error_of(rdma_getaddrinfo(nullptr, nullptr, nullptr, &found)), EINVAL);
}

TEST(Ports, OneInUseIsRefusedUntilItsIdIsDestroyed) {
  CmPeer holder;
  CmSide side;
  holder.listen();
  for (const char* host : {"127.0.0.1", "0.0.0.0", "::"}) {
    EXPECT_EQ(bind_new(side, host), EADDRINUSE) << host;
  }
  holder([](CmSide& other) { other.destroy(other.listener); });
  EXPECT_EQ(bind_new(side, "0.0.0.0"), 0);
  EXPECT_EQ(bind_new(side, "127.0.0.1"), EADDRINUSE);
}

TEST(Ports, EphemeralAndSourceOnesDiffer) {
  CmSide side;
  std::set<uint16_t> ports{0};
  for (int i = 0; i < 70; ++i) {
    ASSERT_EQ(bind_new(side, "127.0.0.1", 0), 0);
    EXPECT_TRUE(ports.insert(rdma_get_src_port(side.id)).second);
    EXPECT_TRUE(ports.insert(rdma_get_src_port(side.resolve())).second);
  }
}

TEST(Ports, ListeningWithoutBindingTakesAnEphemeralOne) {
  CmSide server;
  CmSide client;
  ASSERT_EQ(rdma_listen(server.make_id(), 1), 0);
  rdma_cm_id* listener = server.id;
  client.connect(kUsualTerms, SocketAddress("127.0.0.1", ntohs(rdma_get_src_port(listener))));
  EXPECT_EQ(server.accept().listen_id, listener);
}

TEST(Ports, ARequestJustBeforeBindingOrListeningIsKept) {
  CmSide server;
  CmSide client;
  const auto start = Clock::now();
  client.connect();
  ASSERT_EQ(bind_new(server, "127.0.0.1"), 0);
  const bool answered = client.has_event(3 * kGlance);
  ASSERT_EQ(rdma_listen(server.id, 1), 0);
  if (Clock::now() - start > std::chrono::milliseconds(200))
    GTEST_SKIP() << "it was not just before";
  EXPECT_FALSE(answered);
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
}

TEST(Ports, AreSeparateFromTcpsAndFromEachOthers) {
  const int tcp = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(tcp, SocketAddress(), sizeof(sockaddr_in)) != 0) GTEST_SKIP() << "the TCP port is taken";
  ASSERT_EQ(listen(tcp, 1), 0);
  CmSide datagrams(RDMA_PS_UDP);
  datagrams.listen();
  CmSide client;
  client.connect();
  client.expect(RDMA_CM_EVENT_REJECTED);
  CmSide server;
  server.listen();
  establish(server, client);
  EXPECT_FALSE(readable(tcp, kGlance));
  EXPECT_FALSE(datagrams.has_event());
  close(tcp);
}

TEST(Options, ReuseaddrSharesAPortUntilOneListens) {
  CmSide side;
  rdma_cm_id* first = side.make_id();
  rdma_cm_id* second = side.make_id();
  for (rdma_cm_id* id : {first, second}) {
    ASSERT_EQ(set_option(id, RDMA_OPTION_ID_REUSEADDR, 1), 0);
    ASSERT_EQ(rdma_bind_addr(id, SocketAddress()), 0);
  }
  EXPECT_EQ(bind_new(side, "127.0.0.1"), EADDRINUSE);
  EXPECT_EQ(error_of(rdma_listen(first, 1)), EADDRINUSE);
  side.destroy(second);
  EXPECT_EQ(rdma_listen(first, 1), 0);
  ASSERT_EQ(set_option(side.make_id(), RDMA_OPTION_ID_REUSEADDR, 1), 0);
  EXPECT_EQ(error_of(rdma_bind_addr(side.id, SocketAddress())), EADDRINUSE);
}

TEST(Options, ReuseaddrSharesAPortBetweenAnAddressAndWildcards) {
  CmSide side;
  CmSide client;
  const auto bind_to_share = [&](const char* host) {
    EXPECT_EQ(set_option(side.make_id(), RDMA_OPTION_ID_REUSEADDR, 1), 0);
    return error_of(rdma_bind_addr(side.id, SocketAddress(host)));
  };
  // The first asks only once it is bound.
  ASSERT_EQ(bind_new(side, "0.0.0.0"), 0);
  rdma_cm_id* wildcard = side.id;
  EXPECT_EQ(bind_to_share("127.0.0.1"), EADDRINUSE);
  ASSERT_EQ(set_option(wildcard, RDMA_OPTION_ID_REUSEADDR, 1), 0);
  for (const char* host : {"127.0.0.1", "::"}) {
    ASSERT_EQ(bind_to_share(host), 0) << host;
    EXPECT_EQ(error_of(rdma_listen(side.id, 1)), EADDRINUSE);
    EXPECT_EQ(error_of(rdma_listen(wildcard, 1)), EADDRINUSE);
    side.destroy(side.id);
  }
  EXPECT_EQ(bind_new(side, "127.0.0.1"), EADDRINUSE);
  ASSERT_EQ(rdma_listen(wildcard, 1), 0);
  EXPECT_EQ(bind_to_share("127.0.0.1"), EADDRINUSE);
  establish(side, client);
}

TEST(Options, AfonlyKeepsTheIpv6WildcardFromIpv4) {
  CmSide server;
  CmSide client;
  ASSERT_EQ(set_option(server.make_id(), RDMA_OPTION_ID_AFONLY, 1), 0);
  ASSERT_EQ(rdma_bind_addr(server.id, SocketAddress("::")), 0);
  ASSERT_EQ(rdma_listen(server.id, 1), 0);
  client.connect();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
  EXPECT_EQ(bind_new(server, "0.0.0.0"), 0);
}

TEST(Options, TosAndAckTimeoutReachBothQps) {
  CmSide server;
  CmSide client;
  server.listen();
  ASSERT_EQ(set_option(client.make_id(), RDMA_OPTION_ID_TOS, uint8_t{0x20}), 0);
  ASSERT_EQ(set_option(client.id, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{21}), 0);
  start_resolving(client.id);
  client.expect(RDMA_CM_EVENT_ADDR_RESOLVED);
  ASSERT_EQ(rdma_resolve_route(client.id, 2000), 0);
  client.expect(RDMA_CM_EVENT_ROUTE_RESOLVED);
  client.add_qp();
  ASSERT_EQ(rdma_connect(client.id, nullptr), 0);
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  for (ibv_qp* qp : {server.id->qp, client.id->qp}) {
    EXPECT_EQ(attributes_of(qp).ah_attr.grh.traffic_class, 0x20);
    EXPECT_EQ(attributes_of(qp).timeout, 21);
  }
}

TEST(Options, BadOnesAreRefused) {
  CmSide side;
  EXPECT_EQ(set_option(side.make_id(), RDMA_OPTION_ID_TOS, 1), EINVAL);
  EXPECT_EQ(set_option(side.id, RDMA_OPTION_ID_ACK_TIMEOUT, uint8_t{32}), EINVAL);
  EXPECT_EQ(set_option(side.id, 99, 1), ENOSYS);
  EXPECT_EQ(set_option(side.resolve(), RDMA_OPTION_ID_AFONLY, 1), EINVAL);
}

TEST(Rsocket, OnlyPollingWorks) {
  CmSide side;
  pollfd entry{.fd = side.channel->fd, .events = POLLIN};
  EXPECT_EQ(rpoll(&entry, 1, 0), 0);
  start_resolving(side.make_id());
  EXPECT_EQ(rpoll(&entry, 1, -1), 1);
  EXPECT_EQ(entry.revents, POLLIN);

  char byte = 0;
  EXPECT_EQ(error_of(rsocket(AF_INET, SOCK_STREAM, 0)), EOPNOTSUPP);
  EXPECT_EQ(error_of(rclose(entry.fd)), EOPNOTSUPP);
  EXPECT_EQ(rrecv(entry.fd, &byte, 1, 0), -1);
}

}  // namespace
}  // namespace hv::test
