// The CM's codec against Linux's packets, and its state machine on a simulated network.
#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <random>

#include "cm/connection.hpp"
#include "support/capture.hpp"

namespace hv::cm {
namespace {

using namespace std::chrono_literals;
using State = Connection::State;

// Also checks that each one encodes to the very bytes that Linux sent.
std::vector<Message> messages_in(const char* capture) {
  constexpr size_t kBthAndDeth = 20;
  constexpr size_t kIcrc = 4;
  std::vector<Message> messages;
  for (const test::Packet& packet : test::read_capture(capture)) {
    const std::span<const std::byte> payload = test::udp_payload(packet);
    if (payload.size() != kBthAndDeth + sizeof(Mad) + kIcrc) continue;
    const std::span<const std::byte> mad = payload.subspan(kBthAndDeth, sizeof(Mad));
    const std::optional<Message> message = decode(mad);
    if (!message) throw std::runtime_error("a message does not decode");
    EXPECT_TRUE(std::ranges::equal(encode(*message), mad)) << "message " << messages.size();
    messages.push_back(*message);
  }
  return messages;
}

void expect_ip_header(const Message& request, const char* source, const char* destination) {
  const IpHeader header = IpHeader::of(request).value_or(IpHeader{});
  EXPECT_EQ(header.source.text(), source);
  EXPECT_EQ(header.destination.text(), destination);
  Message again;
  header.write_to(again);
  EXPECT_TRUE(again.private_data == request.private_data);
}

TEST(CmCodec, ReadsAConnectionOfLinux) {
  const std::vector<Message> seen = messages_in("cm-connect");
  ASSERT_EQ(seen.size(), 5U);
  const Message& req = seen[0];
  EXPECT_EQ(req.kind, Kind::kReq);
  EXPECT_EQ(req.service_id, service_id(RDMA_PS_TCP, 7174));
  EXPECT_EQ(req.qpn, 0x29U);
  EXPECT_EQ(req.psn, 0x26485bU);
  EXPECT_EQ(req.flow_label, 0x1e33U);
  EXPECT_EQ(req.mtu, IBV_MTU_1024);
  EXPECT_EQ(req.responder_resources, 1);
  EXPECT_EQ(req.retry_count, 7);
  EXPECT_EQ(req.ack_timeout, 19);
  EXPECT_EQ(req.sender_gid.text(), "192.168.77.3");
  expect_ip_header(req, "192.168.77.3", "192.168.77.2");

  const Message& rep = seen[1];
  EXPECT_EQ(rep.kind, Kind::kRep);
  EXPECT_EQ(rep.remote_id, req.local_id);
  EXPECT_EQ(rep.qpn, 0x28U);
  EXPECT_EQ(rep.psn, 0x4f99a4U);
  EXPECT_EQ(rep.rnr_retry_count, 7);
  EXPECT_EQ(seen[2].kind, Kind::kRtu);
  EXPECT_EQ(seen[3].kind, Kind::kDreq);
  EXPECT_EQ(seen[3].qpn, rep.qpn);
  EXPECT_TRUE(Connection::answer_stray(seen[3]) == seen[4]);
}

TEST(CmCodec, ReadsAConnectionOverIpv6) {
  const std::vector<Message> seen = messages_in("cm-connect-ipv6");
  ASSERT_EQ(seen.size(), 5U);
  EXPECT_EQ(seen[0].receiver_gid.text(), "fd77::2");
  expect_ip_header(seen[0], "fd77::3", "fd77::2");
}

TEST(CmCodec, RefusesAsLinuxDoesWhenNobodyListens) {
  const std::vector<Message> seen = messages_in("cm-reject");
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_EQ(seen[1].verdict, kInvalidServiceId);
  EXPECT_TRUE(Connection::answer_stray(seen[0]) == seen[1]);
}

TEST(CmCodec, ReadsALookupOfLinux) {
  const std::vector<Message> seen = messages_in("cm-sidr");
  ASSERT_EQ(seen.size(), 2U);
  EXPECT_EQ(seen[0].service_id, service_id(RDMA_PS_UDP, 7174));
  expect_ip_header(seen[0], "192.168.77.3", "192.168.77.2");
  EXPECT_EQ(seen[1].remote_id, seen[0].local_id);
  EXPECT_EQ(seen[1].qpn, 0x29U);
  EXPECT_EQ(seen[1].qkey, uint32_t{RDMA_UDP_QKEY});
}

TEST(CmCodec, RefusesWhatIsNoMessageOfTheCm) {
  const Mad good = encode({});
  ASSERT_TRUE(decode(good));
  EXPECT_FALSE(decode(std::span(good).first(good.size() - 1)));
  // The versions, the class, the method and the attribute.
  for (const size_t offset : {0, 1, 2, 3, 16, 17}) {
    Mad bad = good;
    bad[offset] ^= std::byte{0x40};
    EXPECT_FALSE(decode(bad)) << offset;
  }
  EXPECT_FALSE(IpHeader::of({}));
}

struct Conditions {
  unsigned loss = 0;     // Per cent, as are repeats.
  unsigned repeats = 0;  // Each copy is delayed on its own, which also reorders them.
  os::Duration delay{};
  bool lookup = false;
  bool fickle = false;  // The users also reject, disconnect and give up.
};

// Two ends, their users, and the network between them.
class Simulation {
 public:
  struct End final : Connection::Output {
    End(Simulation& owner, uint32_t id) : simulation(owner), connection(*this, id, 8ms) {}
    void send(const Message& message) override { simulation.carry(*this, message); }
    void report(rdma_cm_event_type event, int status, const Message* /*cause*/) override {
      simulation.tell(*this, event, status);
    }
    [[nodiscard]] bool established() const { return connection.state() == State::kEstablished; }

    Simulation& simulation;
    Connection connection;
    bool agreed = false;  // Its user has accepted, or established.
    bool left = false;    // Its user has ended the connection, or refused it.
    bool told_established = false;
    bool told_over = false;
    bool timed_out = false;
    bool gave_up = false;  // Its peer never answered its DREQ.
  };

  Simulation(uint32_t seed, const Conditions& conditions) : random_(seed), given_(conditions) {
    active.connection.connect({.kind = given_.lookup ? Kind::kSidrReq : Kind::kReq}, now_);
    if (given_.fickle) plan_to_leave(active);
  }

  // Until nothing is in flight, planned or due.
  void run() {
    for (int steps = 0; steps < 100'000; ++steps) {
      const os::Instant planned = plans_.empty() ? os::kNever : plans_.begin()->first;
      const os::Instant next =
          std::min({planned, active.connection.due(), passive.connection.due()});
      if (next == os::kNever) return;
      now_ = next;
      if (next == planned) plans_.extract(plans_.begin()).mapped()();
      active.connection.expire(now_);
      const bool ending = passive.connection.ending();
      passive.connection.expire(now_);
      passive.gave_up |= ending && !passive.connection.ending();
    }
    FAIL() << "it never ends";
  }

  void disconnect(End& end) { end.left |= end.connection.disconnect(now_); }

  End active{*this, 1};
  End passive{*this, 2};

 private:
  End& other(const End& end) { return &end == &active ? passive : active; }
  bool chance(unsigned per_cent) { return random_() % 100 < per_cent; }

  void plan(os::Duration within, std::function<void()> step) {
    plans_.emplace(now_ + within * static_cast<int64_t>(random_() % 1024) / 1024, std::move(step));
  }

  // From microseconds to a minute, so that it falls on every side of the timers.
  os::Duration thinking() { return given_.fickle ? 1us * (1 << random_() % 27) : 100ms; }

  void carry(End& from, const Message& message) {
    do {
      if (chance(given_.loss)) continue;
      plan(given_.delay, [this, &to = other(from), mad = encode(message)] {
        const Message arrived = decode(mad).value_or(Message{});
        const State state = to.connection.state();
        if (state != State::kClosed && (state != State::kIdle || is_request(arrived.kind))) {
          to.connection.receive(arrived, now_);
        } else if (const std::optional<Message> answer = Connection::answer_stray(arrived)) {
          carry(to, *answer);
        }
      });
    } while (chance(given_.repeats));
  }

  void plan_to_leave(End& end) {
    if (chance(60)) return;
    plan(thinking(), [this, &end] {
      if (chance(50) && end.agreed) return disconnect(end);
      end.left = true;
      if (chance(30) && end.connection.reject({.kind = Kind::kRej}, now_)) return;
      end.connection.abandon(now_);
    });
  }

  void decide(End& end) {
    const Kind refusal = given_.lookup ? Kind::kSidrRep : Kind::kRej;
    if (given_.fickle && chance(15)) {
      end.left |= end.connection.reject({.kind = refusal, .verdict = kSidrRejected}, now_);
    } else if (&end == &active) {
      end.agreed = end.connection.establish();
    } else {
      end.agreed =
          end.connection.accept({.kind = given_.lookup ? Kind::kSidrRep : Kind::kRep}, now_);
    }
  }

  void tell(End& end, rdma_cm_event_type event, int status) {
    if (event == RDMA_CM_EVENT_TIMEWAIT_EXIT) return;
    const End& peer = other(end);
    EXPECT_FALSE(end.told_over) << "event " << event << " after the last";
    if (event == RDMA_CM_EVENT_CONNECT_REQUEST || event == RDMA_CM_EVENT_CONNECT_RESPONSE) {
      EXPECT_FALSE(end.agreed) << "asked twice";
      plan(thinking(), [this, &end] { decide(end); });
      if (given_.fickle) plan_to_leave(end);
    } else if (event == RDMA_CM_EVENT_ESTABLISHED) {
      EXPECT_TRUE(peer.agreed);
      EXPECT_FALSE(std::exchange(end.told_established, true));
    } else {
      end.told_over = true;
      end.timed_out = status == -ETIMEDOUT;
      // A lookup's server forgets its answer, so a late repeat may find nobody.
      EXPECT_TRUE(end.timed_out || end.left || peer.left || peer.timed_out || given_.lookup)
          << "event " << event << " without a cause";
    }
  }

  std::mt19937 random_;
  Conditions given_;
  os::Instant now_;
  std::multimap<os::Instant, std::function<void()>> plans_;
};

TEST(CmSimulation, RepeatsAndReorderingNeverBreakAConnection) {
  for (uint32_t seed = 0; seed < 500 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed, {.loss = seed % 2 * 20, .repeats = 40, .delay = 200ms});
    simulation.run();
    EXPECT_TRUE(simulation.active.established() && simulation.passive.established());
    simulation.disconnect(seed % 4 < 2 ? simulation.active : simulation.passive);
    simulation.run();
    for (const Simulation::End* end : {&simulation.active, &simulation.passive}) {
      EXPECT_TRUE(end->told_over && !end->timed_out);
    }
  }
}

TEST(CmSimulation, BothSidesAgreeOrOneTimesOut) {
  int established = 0;
  int closed = 0;
  int timed_out = 0;
  for (uint32_t seed = 0; seed < 5000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    constexpr std::array<unsigned, 7> kLosses{0, 10, 30, 50, 70, 95, 100};
    const bool lookup = seed % 5 == 0;
    Simulation simulation(seed, {.loss = kLosses[seed % 7],
                                 .repeats = seed % 3 * 20,
                                 .delay = 10us * (1 << seed % 19),
                                 .lookup = lookup,
                                 .fickle = true});
    Simulation::End& active = simulation.active;
    Simulation::End& passive = simulation.passive;
    simulation.run();
    // A server that has rejected tells nobody that it has timed out.
    if (active.timed_out || passive.timed_out || passive.gave_up) {
      ++timed_out;
    } else {
      EXPECT_EQ(active.established(), passive.established());
      ++(active.established() ? established : closed);
    }

    for (Simulation::End* end : {&active, &passive}) {
      if (end->established()) simulation.disconnect(*end);
    }
    simulation.run();
    for (const Simulation::End* end : {&active, &passive}) {
      const State state = end->connection.state();
      if (state == State::kIdle) continue;
      EXPECT_EQ(state, State::kClosed);
      EXPECT_TRUE(end->told_over || end->left ||
                  (lookup && (end->agreed || end->told_established)));
    }
  }
  EXPECT_GT(std::min({established, closed, timed_out}), 300);
}

struct Deaf final : Connection::Output {
  void send(const Message& /*message*/) override {}
  void report(rdma_cm_event_type /*event*/, int /*status*/, const Message* /*cause*/) override {}
};

TEST(CmConnection, KeepsItsPeersIdWhateverComesLater) {
  Deaf output;
  Connection passive(output, 1, 8ms);
  passive.receive({.kind = Kind::kReq, .local_id = 77}, {});
  ASSERT_TRUE(passive.reject({.kind = Kind::kRej}, {}));
  passive.receive({.kind = Kind::kRep, .local_id = 0, .remote_id = 1}, {});
  EXPECT_EQ(passive.peer_id(), 77U);
}

struct Recorder final : Connection::Output {
  void send(const Message& message) override { sent.push_back(message); }
  void report(rdma_cm_event_type event, int /*status*/, const Message* /*cause*/) override {
    events.push_back(event);
  }

  std::vector<Message> sent;
  std::vector<rdma_cm_event_type> events;
};

// A client and a server that has accepted. The test carries their messages, or loses them.
struct CmHandshake : testing::Test {
  static constexpr uint64_t kServersGuid = 0x0102030405060708;

  CmHandshake() {
    client.connect({.kind = Kind::kReq, .qpn = 10}, {});
    server.receive(of_client.sent.back(), {});
    server.accept({.kind = Kind::kRep, .guid = kServersGuid, .qpn = 20}, {});
    client.receive(of_server.sent.back(), {});
    client.establish();
  }

  Recorder of_client;
  Recorder of_server;
  Connection client{of_client, 1, 8ms};
  Connection server{of_server, 2, 8ms};
};

// The ARI's length is in the upper seven bits of byte 33, and the ARI starts at byte 36.
void expect_time_out_with_guid(const Message& refusal) {
  const Mad mad = encode(refusal);
  EXPECT_EQ(refusal.verdict, kTimedOut);
  EXPECT_EQ(std::to_integer<int>(mad[33]), 8 << 1);
  for (int i = 0; i < 8; ++i) EXPECT_EQ(std::to_integer<int>(mad[36 + i]), i + 1);
}

TEST(CmConnection, ARequestThatIsAbandonedIsRejectedWithTheGuid) {
  Recorder output;
  Connection active(output, 1, 8ms);
  active.connect({.kind = Kind::kReq, .guid = 0x0102030405060708}, {});
  active.abandon({});
  expect_time_out_with_guid(output.sent.back());
}

TEST_F(CmHandshake, AReplyThatTimesOutIsRejectedWithTheGuid) {
  server.expire(os::Instant(1h));
  EXPECT_EQ(of_server.events.back(), RDMA_CM_EVENT_UNREACHABLE);
  expect_time_out_with_guid(of_server.sent.back());
}

TEST_F(CmHandshake, ADreqForAnotherQpIsIgnored) {
  server.receive(of_client.sent.back(), {});
  ASSERT_TRUE(client.disconnect({}));
  Message stale = of_client.sent.back();
  ++stale.qpn;
  server.receive(stale, {});
  EXPECT_EQ(server.state(), State::kEstablished);
  EXPECT_EQ(of_server.sent.back().kind, Kind::kRep);
  server.receive(of_client.sent.back(), {});
  EXPECT_EQ(of_server.events.back(), RDMA_CM_EVENT_DISCONNECTED);
}

TEST_F(CmHandshake, AnRtuBringsALostRejAgain) {
  ASSERT_TRUE(server.reject({.kind = Kind::kRej, .verdict = kConsumerReject}, {}));
  of_server.sent.clear();
  server.receive(of_client.sent.back(), {});
  client.receive(of_server.sent.at(0), {});
  EXPECT_EQ(of_client.events.back(), RDMA_CM_EVENT_REJECTED);
}

TEST_F(CmHandshake, TheClientIsDisconnectedThoughTheRtuAndEveryRejAreLost) {
  server.abandon({});
  server.expire(server.due());
  ASSERT_EQ(of_server.sent.back().kind, Kind::kDreq);
  client.receive(of_server.sent.back(), {});
  EXPECT_EQ(of_client.events.back(), RDMA_CM_EVENT_DISCONNECTED);
  server.receive(of_client.sent.back(), {});
  EXPECT_EQ(server.state(), State::kTimewait);
  EXPECT_EQ(of_server.events, std::vector{RDMA_CM_EVENT_CONNECT_REQUEST});
}

TEST_F(CmHandshake, AnMraDoesNotPutOffTheReplyThatMakesUpForALostRtu) {
  const os::Instant due = server.due();
  server.receive({.kind = Kind::kMra, .local_id = 1, .remote_id = 2, .subject = kAboutRep}, {});
  EXPECT_EQ(server.due(), due);
}

TEST(CmConnection, AwaitsNoAnswerToARequestThatHasHadOne) {
  Deaf output;
  Connection active(output, 1, 8ms);
  ASSERT_TRUE(active.connect({.kind = Kind::kReq}, {}));
  EXPECT_TRUE(active.awaits_answer_to(Kind::kReq));
  active.receive({.kind = Kind::kRep, .local_id = 2, .remote_id = 1}, {});
  EXPECT_FALSE(active.awaits_answer_to(Kind::kReq));
  ASSERT_TRUE(active.establish());
  EXPECT_FALSE(active.awaits_answer_to(Kind::kRtu));
}

}  // namespace
}  // namespace hv::cm
