// Peers that are killed, and servers that run short of backlog, descriptors or memory.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <vector>

#include "support/cm.hpp"

namespace hv::test {
namespace {

struct KilledServer : testing::Test {
  KilledServer() { server.listen(); }

  CmPeer server;
  CmSide client;
};

TEST_F(KilledServer, FreesItsPortAtOnce) {
  server.kill();
  EXPECT_EQ(rdma_bind_addr(client.make_id(), SocketAddress()), 0);
}

TEST_F(KilledServer, BeforeItReadsTheRequest) {
  server.stop();
  client.connect();
  server.kill();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST_F(KilledServer, BeforeItAnswers) {
  client.connect();
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  // Meanwhile the client repeats its request, and is told to be patient.
  EXPECT_FALSE(client.has_event(5 * kGlance));
  server.kill();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_REJECTED).status, 8);
}

TEST_F(KilledServer, AfterItAccepts) {
  client.connect();
  server.accept();
  ASSERT_TRUE(client.has_event(kDeadline));
  server.kill();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  // Which it is depends on whether the death or the fetch came first.
  const rdma_cm_event_type end = client.next().event;
  EXPECT_TRUE(end == RDMA_CM_EVENT_REJECTED || end == RDMA_CM_EVENT_DISCONNECTED) << end;
}

TEST_F(KilledServer, WhileEstablished) {
  establish(server, client);
  server.kill();
  client.expect(RDMA_CM_EVENT_DISCONNECTED);
  EXPECT_EQ(rdma_disconnect(client.id), 0);
}

TEST_F(KilledServer, WhileTheClientDisconnects) {
  establish(server, client);
  server.stop();
  ASSERT_EQ(rdma_disconnect(client.id), 0);
  server.kill();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
}

TEST(KilledLookup, IsUnreachable) {
  CmPeer server(RDMA_PS_UDP);
  CmSide client(RDMA_PS_UDP);
  server.listen();
  client.connect();
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  server.kill();
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE).status, 1);
}

// Each test ends by showing that the server has lost nothing else.
struct KilledClient : testing::Test {
  KilledClient() {
    server.listen();
    establish(server, bystander);
    bystanders = server.id;
    client.connect();
  }

  void TearDown() override {
    bystander.post_receive();
    server.send(bystanders->qp, 9);
    EXPECT_EQ(bystander.received(), 9U);
    establish(server, bystander);
  }

  void finish_connecting() {
    server.accept();
    client.expect(RDMA_CM_EVENT_ESTABLISHED);
    server.expect(RDMA_CM_EVENT_ESTABLISHED);
  }

  CmPeer client;
  CmPeer bystander;
  CmSide server;
  rdma_cm_id* bystanders;
};

TEST_F(KilledClient, BeforeItsRequestIsFetched) {
  ASSERT_TRUE(server.has_event(kDeadline));
  client.kill();
  const CmEvent request = server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_REJECTED).id, request.id);
}

TEST_F(KilledClient, BeforeItIsAnswered) {
  server.expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  client.kill();
  server.expect(RDMA_CM_EVENT_REJECTED);
  server.add_qp();
  EXPECT_EQ(error_of(rdma_accept(server.id, nullptr)), EINVAL);
}

TEST_F(KilledClient, AfterItIsAccepted) {
  server.accept();
  client.kill();
  server.expect(RDMA_CM_EVENT_REJECTED);
  EXPECT_EQ(state_of(server.id->qp), IBV_QPS_ERR);
}

TEST_F(KilledClient, WhileEstablished) {
  finish_connecting();
  client.kill();
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_DISCONNECTED).id, server.id);
}

TEST_F(KilledClient, WhileTheServerDisconnects) {
  finish_connecting();
  client.stop();
  ASSERT_EQ(rdma_disconnect(server.id), 0);
  client.kill();
  EXPECT_EQ(server.expect(RDMA_CM_EVENT_DISCONNECTED).status, 0);
}

void accept_with_a_receive(CmSide& server) {
  server.add_qp();
  server.post_receive(server.id->qp);
  require_zero(rdma_accept(server.id, nullptr), "rdma_accept");
}

// Accepts until that many connections are established. Each has a receive posted.
void serve(CmSide& server, int count) {
  while (count > 0) {
    const CmEvent event = server.next();
    if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      accept_with_a_receive(server);
    } else {
      ASSERT_EQ(event.event, RDMA_CM_EVENT_ESTABLISHED);
      --count;
    }
  }
}

// Sends a number of its own, from `first` on, over each connection that it is making.
void greet(CmSide& client, int count, int first) {
  for (int i = 0; i < count; ++i) {
    client.send(client.expect(RDMA_CM_EVENT_ESTABLISHED).id->qp, first + i);
  }
}

void expect_greetings(CmSide& server, size_t count) {
  std::set<uint32_t> numbers;
  for (size_t i = 0; i < count; ++i) numbers.insert(server.received());
  EXPECT_EQ(numbers.size(), count);
  // No request came twice. The listener is the one more.
  EXPECT_EQ(server.ids.size(), count + 1);
}

void limit_descriptors(rlim_t count) {
  rlimit limit{};
  require_zero(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
  limit.rlim_cur = count;
  require_zero(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

TEST(Backlog, WhenFullItOnlyDelaysRequests) {
  constexpr int kCount = 6;
  CmPeer client;
  CmSide server;
  server.listen(SocketAddress(), 2);
  for (int i = 0; i < kCount; ++i) client.connect();
  ASSERT_TRUE(server.has_event(kDeadline));
  EXPECT_FALSE(client([](CmSide& side) { return side.has_event(); }));
  client.launch([](CmSide& side) { greet(side, kCount, 0); });
  serve(server, kCount);
  client.result();
  expect_greetings(server, kCount);
}

TEST(Backlog, ARequestForWhichNoDescriptorIsLeftIsRejected) {
  if (HOSTVERBS_SANITIZED) GTEST_SKIP() << "the sanitizers need descriptors of their own";
  CmPeer client;
  CmSide server;
  server.listen();
  // Meeting a process takes descriptors too.
  establish(server, client);
  // A synchronous listener's requests each need a channel.
  ASSERT_EQ(rdma_migrate_id(server.listener, nullptr), 0);
  rdma_event_channel* channel = server.listener->channel;
  ASSERT_EQ(fcntl(channel->fd, F_SETFL, O_NONBLOCK), 0);
  client.connect();
  ASSERT_TRUE(readable(channel->fd, kDeadline));
  limit_descriptors(0);
  rdma_cm_id* id = nullptr;
  EXPECT_EQ(rdma_get_request(server.listener, &id), -1);
  limit_descriptors(1024);
  client.expect(RDMA_CM_EVENT_REJECTED);
}

TEST(Scale, OneServerHoldsManyConnectionsWithFewDescriptors) {
  constexpr int kClients = HOSTVERBS_SANITIZED ? 4 : 20;
  constexpr int kEach = HOSTVERBS_SANITIZED ? 40 : 100;
  limit_descriptors(1024);
  std::vector<CmPeer> clients(kClients);
  CmSide server;
  server.listen();
  for (int i = 0; i < kClients; ++i) {
    clients[i].launch([i](CmSide& side) {
      for (int made = 0; made < kEach; ++made) side.connect();
      greet(side, kEach, i * kEach);
    });
  }
  serve(server, kClients * kEach);
  for (CmPeer& client : clients) client.result();
  expect_greetings(server, kClients * kEach);

  for (CmPeer& client : clients) {
    client([](CmSide& side) {
      while (!side.ids.empty()) side.destroy(*side.ids.begin());
    });
  }
  for (int i = 0; i < kClients * kEach; ++i) server.expect(RDMA_CM_EVENT_DISCONNECTED);
}

struct Footprint {
  int descriptors = 0;
  int64_t heap = 0;    // Bytes in use. What is resident depends on the peak, so on the speed.
  int64_t shared = 0;  // Bytes resident.
  int64_t mappings = 0;
};

// Takes the last connection's id, since no earlier one's time-wait outlasts its own.
Footprint settled_footprint(CmSide& side) {
  side.expect(RDMA_CM_EVENT_TIMEWAIT_EXIT);
  side.destroy(side.id);
  Footprint found;
  const struct mallinfo2 heap = mallinfo2();
  found.heap = static_cast<int64_t>(heap.uordblks + heap.hblkhd);
  for (int fd = 0; fd < 1024; ++fd) found.descriptors += fcntl(fd, F_GETFD) != -1;
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "RssShmem:" && status >> found.shared) found.shared *= 1024;
  }
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) ++found.mappings;
  return found;
}

Footprint serve_cycles(CmSide& server, int count) {
  // The next request may overtake the end of the last connection.
  while (count > 0) {
    const CmEvent event = server.next();
    if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) {
      accept_with_a_receive(server);
    } else if (event.event == RDMA_CM_EVENT_DISCONNECTED) {
      server.received();
      if (--count > 0) server.destroy(event.id);
    }
  }
  return settled_footprint(server);
}

Footprint make_cycles(CmSide& client, int count) {
  while (count > 0) {
    client.connect();
    greet(client, 1, count);
    require_zero(rdma_disconnect(client.id), "rdma_disconnect");
    client.expect(RDMA_CM_EVENT_DISCONNECTED);
    if (--count > 0) client.destroy(client.id);
  }
  return settled_footprint(client);
}

TEST(Scale, DescriptorsAndMemoryStayFlatOverManyCycles) {
  if (HOSTVERBS_SANITIZED) GTEST_SKIP() << "the sanitizers hold on to memory";
  CmPeer client;
  CmSide server;
  server.listen();
  const auto run = [&](int count) {
    client.launch([count](CmSide& side) { return make_cycles(side, count); });
    const Footprint ours = serve_cycles(server, count);
    return std::array{ours, client.result<Footprint>()};
  };
  // Enough to go once round the receive CQ and the pools of numbers.
  const std::array before = run(4500);
  const std::array after = run(20000);
  for (const size_t side : {0, 1}) {
    SCOPED_TRACE(side == 0 ? "the server" : "the client");
    // On the wire, other tests' processes share the port, and come and go as peers.
    const int port_sharers = on_the_wire() ? 32 : 0;
    EXPECT_LE(after[side].descriptors, before[side].descriptors + 2 * port_sharers);
    EXPECT_LE(after[side].mappings, before[side].mappings + 4 + 4 * port_sharers);
    // One allocation lost in each cycle would be five times this.
    EXPECT_LT(after[side].heap - before[side].heap, 128 << 10);
    EXPECT_LT(after[side].shared - before[side].shared, 128 << 10);
  }
}

}  // namespace
}  // namespace hv::test
