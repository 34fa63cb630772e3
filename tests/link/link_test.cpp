// What `hostverbs link` does to traffic. The test and its peers are started by no run, so each is a
// run of its own. Times are asserted only from below, which a slow machine cannot break.
#include <arpa/inet.h>
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include "promises/restrictions.hpp"
#include "support/cm.hpp"
#include "support/peer.hpp"
#include "support/xrc.hpp"

namespace hv::test {
namespace {

using namespace std::chrono_literals;
using std::string;

// The values of vendor_err.
constexpr uint32_t kLinkFault = 42;
constexpr uint32_t kPortDown = 43;

// Gives up after 8 time-outs of 4 ms.
constexpr uint8_t kShortTimeout = 10;
// Outlasts the test, however slowly its cuts are healed.
constexpr uint8_t kLongTimeout = 24;

enum class Medium { kSharedMemory, kSocket, kWire };
// The device on which the test makes its settings.
enum class Place { kRequester, kTarget, kSharedByBoth };

template <class Work>
Clock::duration time_of(Work work) {
  const auto start = Clock::now();
  work();
  return Clock::now() - start;
}

// The user and the addresses of one test.
class Links : public testing::Test {
 protected:
  Links() {
    if (geteuid() != 0) return;
    become_nobody();
    prctl(PR_SET_DUMPABLE, 1);  // As after an exec, so that the command can find us.
  }
  ~Links() override { close(command_); }

  // `host` is 1, 2 or 3.
  static string address(unsigned host) {
    const unsigned number = static_cast<unsigned>(getpid()) % (1 << 13) * 4 + host;
    return "127.77." + std::to_string(number / 256) + "." + std::to_string(number % 256);
  }
  // Chooses the address, or the medium, of the next device that is opened.
  static void use(const string& ip) { setenv("HOSTVERBS_ADDRESS", ip.c_str(), 1); }
  static void use(Medium medium) {
    if (medium == Medium::kWire) setenv("HOSTVERBS_WIRE", "1", 1);
    // A process with such a fault shares no memory.
    if (medium == Medium::kSocket) setenv("HOSTVERBS_FAULT", "drop@0%", 1);
  }

  void link(std::vector<string> words) const {
    words.insert(words.begin(), {"hostverbs", "link"});
    std::vector<char*> argv;
    argv.reserve(words.size() + 1);
    for (string& word : words) argv.push_back(word.data());
    argv.push_back(nullptr);
    const pid_t child = fork();
    if (child == 0) _exit(fexecve(command_, argv.data(), environ));
    int status = -1;
    require(waitpid(child, &status, 0) == child && status == 0, "hostverbs link");
  }

  const string ours = address(1);

 private:
  // The user `nobody` may be unable to enter the build folder.
  const int command_ = open(HOSTVERBS_COMMAND, O_PATH | O_CLOEXEC);
};

class OnEveryLink : public Links, public testing::WithParamInterface<std::tuple<Medium, Place>> {
 protected:
  OnEveryLink() { use(medium); }

  // Connects `self` to `peer`, and warms the fast path.
  void connect(Options options = {}) {
    options.timeout = kLongTimeout;
    use(theirs);
    peer.emplace(options);
    use(ours);
    self.emplace(options);
    join(*peer, *self);
    if (options.type != IBV_QPT_RC) return;
    for (int i = 0; i < 3; ++i) require_zero(self->execute(kSmallWrite), "a first write");
  }
  void set(std::vector<string> words) const {
    words.insert(words.begin(), place == Place::kTarget ? theirs : ours);
    link(std::move(words));
  }
  void complete(uint32_t count) {
    for (uint64_t id = 0; id < count; ++id) ASSERT_EQ(self->next(), done(id));
  }

  const Medium medium = std::get<0>(GetParam());
  const Place place = std::get<1>(GetParam());
  const string theirs = place == Place::kSharedByBoth ? ours : address(2);
  std::optional<Peer> peer;
  std::optional<Endpoint> self;
};

string name_of_case(const testing::TestParamInfo<OnEveryLink::ParamType>& info) {
  constexpr std::array kMedia{"SharedMemory", "Socket", "Wire"};
  constexpr std::array kPlaces{"AtTheRequester", "AtTheTarget", "AtBoth"};
  return string(kMedia.at(static_cast<size_t>(std::get<0>(info.param)))) +
         kPlaces.at(static_cast<size_t>(std::get<1>(info.param)));
}

INSTANTIATE_TEST_SUITE_P(
    , OnEveryLink,
    testing::Combine(testing::Values(Medium::kSharedMemory, Medium::kSocket, Medium::kWire),
                     testing::Values(Place::kRequester, Place::kTarget, Place::kSharedByBoth)),
    name_of_case);

TEST_P(OnEveryLink, ACutThatHealsLosesNothingAndOneThatLastsUsesUpTheRetries) {
  connect();
  set({"cut"});
  fill(self->buffer.part(0, 4 * kPage), 1);
  peer->receive({.id = 7, .offset = 8 * kPage});
  self->post({.op = kWrite, .id = 0, .length = 4 * kPage});
  self->post({.id = 1});
  EXPECT_TRUE(stays_empty(self->cq));
  EXPECT_TRUE(peer->untouched());
  set({"clear"});
  complete(2);
  EXPECT_EQ(peer->next(), done(7));
  EXPECT_TRUE(peer->holds(0, 4 * kPage, 1));

  self->options.timeout = kShortTimeout;
  join(*peer, *self, peer->add_qp(), self->add_qp());
  set({"cut"});
  ibv_wc failure{};
  EXPECT_GE(time_of([&] { self->post({.op = kWrite, .id = 2, .qp = 1}), failure = self->next(); }),
            8 * 4ms);
  EXPECT_EQ(failure, failed(2, IBV_WC_RETRY_EXC_ERR));
  // Packets bring no word of a setting that only the target's run has.
  if (medium == Medium::kSharedMemory || place != Place::kTarget) {
    EXPECT_EQ(failure.vendor_err, kLinkFault);
  }
  EXPECT_FALSE(readable(self->context->async_fd, 0ms));
}

TEST_P(OnEveryLink, ADownPortRaisesEventsAndPassesNothing) {
  connect();
  const auto expect_event = [](Endpoint& owner, ibv_event_type event, ibv_port_state state) {
    ibv_port_attr port{};
    require_zero(ibv_query_port(owner.context, 1, &port), "ibv_query_port");
    EXPECT_EQ(port.state, state);
    ASSERT_TRUE(readable(owner.context->async_fd, 0ms));
    EXPECT_EQ(next_event(owner.context).event_type, event);
  };
  const auto expect_of_owners = [&](ibv_event_type event, ibv_port_state state) {
    if (place != Place::kTarget) expect_event(*self, event, state);
    if (place != Place::kRequester) (*peer)([=](Endpoint& e) { expect_event(e, event, state); });
    EXPECT_FALSE(readable(self->context->async_fd, 0ms));
  };
  set({"down"});
  expect_of_owners(IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
  fill(self->buffer.part(0, 8), 1);
  self->post(kSmallWrite);
  EXPECT_TRUE(stays_empty(self->cq));
  EXPECT_TRUE(peer->untouched());
  set({"up"});
  expect_of_owners(IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
  complete(1);
  EXPECT_TRUE(peer->holds(0, 8, 1));
}

TEST_P(OnEveryLink, ADelayHoldsEachWayAndKeepsTheOrder) {
  connect();
  set({"delay=5ms"});
  peer->receive({.id = 7, .offset = kPage});
  fill(self->buffer.part(0, 8), 1);
  const auto start = Clock::now();
  self->post({.op = kWrite, .id = 0});
  self->post({.op = IBV_WR_RDMA_READ, .id = 1, .offset = 8});
  self->post({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 2, .offset = 16, .compare_add = 1});
  self->post({.id = 3});
  EXPECT_EQ(peer->next(), done(7));
  EXPECT_GE(Clock::now() - start, 5ms);
  complete(4);
  EXPECT_TRUE(holds(self->buffer.part(8, 8), 1));
  EXPECT_EQ(peer->word(0), self->buffer.word(16) + 1);
  EXPECT_GE(time_of([&] { EXPECT_EQ(self->execute(kSmallWrite), IBV_WC_SUCCESS); }), 10ms);
}

TEST_P(OnEveryLink, ARateHoldsForWritesAndReadsOfAllQpsTogether) {
  constexpr uint32_t kLength = 64 << 10;
  connect({.bytes = kLength});
  join(*peer, *self, peer->add_qp(), self->add_qp());
  set({"rate=200Mbit"});
  for (const ibv_wr_opcode op : {kWrite, IBV_WR_RDMA_READ}) {
    const auto start = Clock::now();
    for (size_t i = 0; i < 8; ++i) self->post({.op = op, .length = kLength, .qp = i % 2});
    for (size_t i = 0; i < 8; ++i) ASSERT_EQ(self->next(), done(0));
    EXPECT_GE(Clock::now() - start, 8 * kLength * 40ns);
  }
}

TEST_P(OnEveryLink, ReliableTrafficSurvivesDrops) {
  constexpr uint32_t kCount = 16;
  connect({.bytes = kCount * kPage, .mtu = IBV_MTU_1024});
  set({"drop=10%", "delay=100us"});
  fill(self->buffer.all(), 1);
  for (uint32_t i = 0; i < kCount; ++i) peer->receive({.id = i, .offset = i * kPage});
  for (uint32_t i = 0; i < kCount; ++i) self->post({.id = i, .length = kPage, .offset = i * kPage});
  complete(kCount);
  for (uint32_t i = 0; i < kCount; ++i) ASSERT_EQ(peer->next(), done(i));
  EXPECT_TRUE(peer->holds(0, kCount * kPage, 1));
}

TEST_P(OnEveryLink, DatagramsAreLostDelayedAndDroppedOnce) {
  constexpr uint32_t kCount = 2000;
  connect({.type = IBV_QPT_UD, .recv_depth = kCount + 2, .cq_size = 2 * kCount});
  (*peer)([](Endpoint& e) {
    for (uint32_t i = 0; i < kCount + 2; ++i) e.receive({});
  });
  const auto send = [&](uint32_t number) {
    ASSERT_EQ(self->execute({.op = IBV_WR_SEND_WITH_IMM, .immediate = number}), IBV_WC_SUCCESS);
  };
  // A target that drops packets itself might not read this one until the cut has healed.
  if (place != Place::kTarget || medium == Medium::kSharedMemory) {
    set({"cut"});
    send(1);
    EXPECT_TRUE(peer->receives_nothing());
    set({"clear"});
  }
  set({"delay=5ms"});
  EXPECT_GE(time_of([&] {
              send(2);
              EXPECT_EQ(ntohl(peer->next().imm_data), 2U);
            }),
            5ms);

  // Half are dropped; three quarters would be, if both ends applied the setting. The chance that a
  // right count is outside the bounds is below 1e-18.
  set({"delay=0", "drop=50%"});
  uint32_t arrived = 0;
  for (uint32_t round = 1; round <= kCount / 100; ++round) {
    for (int i = 0; i < 99; ++i) send(0);
    // A numbered datagram ends the round, so that no socket ever holds much. It is as likely to be
    // lost as any other.
    ASSERT_TRUE(eventually([&] {
      send(round);
      const auto [count, last] = (*peer)([](Endpoint& e) {
        std::array<uint32_t, 2> seen{};
        for (ibv_wc wc{}; ibv_poll_cq(e.cq, 1, &wc) == 1; e.receive({})) {
          seen = {seen[0] + (wc.imm_data == 0), std::max(seen[1], ntohl(wc.imm_data))};
        }
        return seen;
      });
      arrived += count;
      return last == round;
    }));
  }
  EXPECT_NEAR(arrived, 990, 200);
}

TEST_P(OnEveryLink, AConnectionWaitsForACutToHealAndIsDelayed) {
  use(theirs);
  CmPeer server;
  use(ours);
  CmSide client;
  const SocketAddress target(theirs.c_str());
  server.listen(target);
  client.resolve(target);  // This opens the device.
  set({"cut"});
  client.connect(kUsualTerms, target);
  EXPECT_FALSE(server([](CmSide& side) { return side.has_event(30ms); }));
  EXPECT_FALSE(client.has_event());
  set({"clear"});
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);

  set({"delay=5ms"});
  const auto start = Clock::now();
  client.connect(kUsualTerms, target);
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
  // Of the REQ, the REP and the RTU, a process that shares no memory delays only what it receives.
  EXPECT_GE(Clock::now() - start, medium == Medium::kSocket ? 5ms : 15ms);
}

class OnEachMedium : public Links, public testing::WithParamInterface<Medium> {
 protected:
  OnEachMedium() { use(GetParam()); }
  const string theirs = address(2);
};

INSTANTIATE_TEST_SUITE_P(, OnEachMedium, testing::Values(Medium::kSharedMemory, Medium::kWire),
                         [](const auto& one) {
                           return one.param == Medium::kWire ? "Wire" : "SharedMemory";
                         });

TEST_P(OnEachMedium, ACutBetweenTwoAddressesHoldsBothWaysAndSparesAThird) {
  use(theirs);
  Peer peer({.timeout = kLongTimeout});
  use(address(3));
  Peer third;
  use(ours);
  Endpoint self({.timeout = kLongTimeout});
  join(peer, self);
  join(third, self, 0, self.add_qp());
  link({ours, "--to", theirs, "cut"});
  self.post({.op = kWrite, .id = 1});
  peer.post({.op = kWrite, .id = 2});
  self.post({.op = kWrite, .id = 3, .qp = 1});
  EXPECT_EQ(self.next(), done(3));
  EXPECT_EQ(third.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_TRUE(peer.receives_nothing());
  link({theirs, "--to", ours, "clear"});
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(peer.next(), done(2));
}

// If the WRs crossed one at a time, they would take longer than ctest allows the test.
TEST_P(OnEachMedium, WrsAreInFlightTogether) {
  constexpr uint32_t kCount = 8192;
  use(ours);
  Pair pair({.send_depth = kCount, .cq_size = kCount});
  link({ours, "delay=10ms"});
  for (uint32_t i = 0; i < kCount; ++i) pair.self.post({.op = kWrite, .id = i});
  for (uint32_t i = 0; i < kCount; ++i) ASSERT_EQ(pair.self.next(), done(i));
}

TEST_P(OnEachMedium, ARoundTripThatOutlastsTheRetriesFailsTheQp) {
  use(ours);
  Pair pair({.timeout = kShortTimeout});
  link({ours, "delay=20s"});
  pair.self.post(kSmallWrite);
  const ibv_wc failure = pair.self.next();
  EXPECT_EQ(failure, failed(0, IBV_WC_RETRY_EXC_ERR));
  EXPECT_EQ(failure.vendor_err, kLinkFault);
}

TEST_P(OnEachMedium, ErrorsAndMissingReceivesKeepTheirPlaceBehindADelay) {
  use(ours);
  auto [peer, self] = Pair();
  link({ours, "delay=1ms"});
  self.post({.op = kWrite, .id = 0});
  self.post({.id = 1});
  self.post({.op = kWrite, .id = 2, .rkey = self.links[0].remote.rkey + 1});
  self.post({.op = kWrite, .id = 3});
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(stays_empty(self.cq));
  peer.receive({.id = 7});
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(self.next(), failed(2, IBV_WC_REM_ACCESS_ERR));
  EXPECT_EQ(self.next(), flushed(3));
}

TEST_P(OnEachMedium, ASleeperIsWokenAfterTheDelay) {
  use(ours);
  auto [peer, self] = Pair();
  link({ours, "delay=2ms"});
  require_zero(ibv_req_notify_cq(self.cq, 0), "ibv_req_notify_cq");
  const auto start = Clock::now();
  self.post(kSmallWrite);
  ASSERT_TRUE(readable(self.channel->fd, kDeadline));
  EXPECT_GE(Clock::now() - start, 4ms);
  EXPECT_EQ(self.next(), done(0));
}

TEST_P(OnEachMedium, UcIsPacedByARateAndLosesNothingToIt) {
  constexpr uint32_t kCount = 16;
  use(theirs);
  const Options options{.type = IBV_QPT_UC, .bytes = 16 << 10};
  Peer peer(options);
  use(ours);
  Endpoint self(options);
  join(peer, self);
  link({ours, "rate=100Mbit"});
  for (uint32_t i = 0; i < kCount; ++i) peer.receive({.id = i, .length = 16 << 10});
  const auto start = Clock::now();
  for (uint32_t i = 0; i < kCount; ++i) self.post({.id = i, .length = 16 << 10});
  for (uint32_t i = 0; i < kCount; ++i) ASSERT_EQ(self.next(), done(i));
  EXPECT_GE(Clock::now() - start, 14ms);
  for (uint32_t i = 0; i < kCount; ++i) ASSERT_EQ(peer.next(), done(i));
  EXPECT_GE(Clock::now() - start, kCount * (16 << 10) * 80ns);
}

TEST_P(OnEachMedium, XrcIsCutAndDelayed) {
  use(theirs);
  Peer peer;
  const uint32_t srqn = peer([](Endpoint& e) { return enter_domain(e, -1); });
  use(ours);
  Endpoint self({.type = IBV_QPT_XRC_SEND, .timeout = kLongTimeout});
  join(peer, self);
  peer.receive({.id = 7});
  link({theirs, "cut"});
  self.post({.srqn = srqn});
  EXPECT_TRUE(peer.receives_nothing());
  link({theirs, "clear"});
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(peer.next(), done(7));
  link({theirs, "delay=2ms"});
  EXPECT_GE(time_of([&] { EXPECT_EQ(self.execute({.op = kWrite, .srqn = srqn}), 0); }), 4ms);
}

TEST_P(OnEachMedium, AConnectionFailsIfTheCutOutlastsItsRetries) {
  use(theirs);
  CmPeer server;
  use(ours);
  CmSide client;
  server.listen(SocketAddress(theirs.c_str()));
  link({theirs, "cut"});
  client.connect(kUsualTerms, SocketAddress(theirs.c_str()));
  ASSERT_TRUE(client.has_event(100s));
  EXPECT_EQ(client.expect(RDMA_CM_EVENT_UNREACHABLE).status, -ETIMEDOUT);
}

TEST_F(Links, AStoppedProcessHoldsUpNothingAndHearsOfAFlapLater) {
  const string theirs = address(2);
  use(theirs);
  Peer peer;
  use(ours);
  Endpoint self({.timeout = kShortTimeout});
  join(peer, self);
  ASSERT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  {
    const Stopped stopped(peer);
    link({theirs, "down"});
    self.post(kSmallWrite);
    const ibv_wc failure = self.next();
    EXPECT_EQ(failure, failed(0, IBV_WC_RETRY_EXC_ERR));
    EXPECT_EQ(failure.vendor_err, kPortDown);
    link({theirs, "up"});
  }
  EXPECT_EQ(peer.next_event(), IBV_EVENT_PORT_ERR);
  EXPECT_EQ(peer.next_event(), IBV_EVENT_PORT_ACTIVE);
}

TEST_F(Links, AMulticastSkipsTheMemberThatIsCutOff) {
  static constexpr ibv_gid kGroup{.raw = {0xff, 0x0e, 0x77}};
  constexpr Card kGroupCard{.gid = kGroup, .qpn = 0xffffff};
  const Options options{.type = IBV_QPT_UD};
  use(address(2));
  Peer cut_off(options);
  use(address(3));
  Peer reached(options);
  use(ours);
  Endpoint self(options);
  for (Peer* member : {&cut_off, &reached}) {
    member->connect(self.card());
    member->receive({.id = 7});
    (*member)([](Endpoint& e) { require_zero(ibv_attach_mcast(e.qp(), &kGroup, 0), "attaching"); });
  }
  self.connect(kGroupCard);
  link({address(2), "cut"});
  link({ours, "delay=2ms"});
  EXPECT_GE(time_of([&] {
              self.post({});
              EXPECT_EQ(reached.next(), done(7));
            }),
            2ms);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(cut_off.receives_nothing());
  for (Peer* member : {&cut_off, &reached}) {
    (*member)([](Endpoint& e) { require_zero(ibv_detach_mcast(e.qp(), &kGroup, 0), "detaching"); });
  }
}

}  // namespace
}  // namespace hv::test
