// Thousands of RC engines behind sockets of bounded size, on a simulated clock; and their timers.
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <deque>
#include <queue>
#include <random>
#include <semaphore>

#include "transport/roce/requester.hpp"
#include "transport/roce/rx_lock.hpp"
#include "transport/roce/sequencer.hpp"
#include "transport/roce/timer_queue.hpp"

namespace hv::roce::load {
namespace {

using namespace std::chrono_literals;

constexpr uint32_t kMtu = 4096;
constexpr os::Duration kAckTimeout = 4096ns * (1 << 14);
constexpr std::array<std::byte, kMtu> kZeros{};

class Connection;

// A process: its socket drops what it cannot hold, and is read at a steady pace.
struct Node {
  size_t capacity = 100'000;
  os::Instant stopped_until;
  std::deque<std::pair<Connection*, Packet>> socket;
  size_t fullest = 0;
  Congestion::BusyCount busy{0};
  std::map<const Node*, Congestion> congestions;
};

struct Work {
  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE;
  uint32_t length = 4 * kMtu;
  unsigned requests = 2;
  uint8_t timeout = 14;
  bool peer_is_gone = false;
  unsigned busy_tries = 0;  // How often the responder cannot execute an atomic yet.
  os::Duration busy_for{};  // How long it cannot take a receive yet. Without this it has none.
};

class Network {
 public:
  explicit Network(unsigned seed = 0) : random(seed) {}

  Node& add_node() { return nodes_.emplace_back(); }
  void connect(Node& from, Node& to, size_t count, const Work& work);
  // Until `done()`, or for a simulated minute.
  template <class Done>
  void run(Done done);
  void run() {
    run([&] { return finished + failed == connections.size(); });
  }
  void schedule(Connection& connection, os::Instant due) { timers_.emplace(due, &connection); }
  [[nodiscard]] os::Duration elapsed() const { return now - kStart; }

  static constexpr os::Instant kStart{1s};
  os::Instant now = kStart;
  std::mt19937 random;
  unsigned loss = 0;  // Percent.
  size_t finished = 0;
  size_t failed = 0;
  std::vector<std::unique_ptr<Connection>> connections;

 private:
  using Timer = std::pair<os::Instant, Connection*>;
  struct Later {
    bool operator()(const Timer& a, const Timer& b) const { return a.first > b.first; }
  };

  std::deque<Node> nodes_;
  std::priority_queue<Timer, std::vector<Timer>, Later> timers_;
};

// Both ends of a QP. The other simulation checks the data, so this one moves none.
class Connection final : Requester::Host, Sequencer::Host {
 public:
  Connection(Network& network, Node& from, Node& to, const Work& work)
      : network_(network),
        from_(from),
        to_(to),
        work_(work),
        congestion_(from.congestions.try_emplace(&to, from.busy).first->second) {
    take_turn();
  }

  void deliver(const Packet& packet) {
    if (packet.is_request()) {
      if (!work_.peer_is_gone) sequencer_.receive(packet);
      if (sequencer_.take_delayed_ack() > 0) send(from_, sequencer_.ack(), 0);
      return;
    }
    requester_.receive(packet, network_.now);
    take_turn();
    congestion_.run_queue();
  }

  void expire(os::Instant due) {
    if (due != scheduled_) return;
    scheduled_ = os::kNever;
    // As the wire does, a process that resumes first reads its socket.
    if (network_.now < from_.stopped_until + 1ms)
      return network_.schedule(*this, scheduled_ = from_.stopped_until + 1ms);
    requester_.expire(network_.now);
    take_turn();
    congestion_.run_queue();
  }

  void lose_peer() { work_.peer_is_gone = true; }
  void post() {
    ++work_.requests;
    take_turn();
  }

  unsigned completed = 0;
  ibv_wc_status status = IBV_WC_SUCCESS;
  std::vector<os::Instant> transmissions;

 private:
  void take_turn() override {
    requester_.push(network_.now, true);
    if (requester_.due() < scheduled_) network_.schedule(*this, scheduled_ = requester_.due());
  }

  Outcome send(Node& node, Packet packet, uint32_t size) {
    packet.payload = Bytes(kZeros).first(size);
    if (node.socket.size() < node.capacity && network_.random() % 100 >= network_.loss)
      node.socket.emplace_back(this, packet);
    node.fullest = std::max(node.fullest, node.socket.size());
    return {};
  }

  const ibv_send_wr* request(uint32_t n) override {
    return completed + n < work_.requests ? &wr_ : nullptr;
  }
  void finish_oldest(const Outcome& outcome) override {
    status = static_cast<ibv_wc_status>(outcome.status);
    network_.failed += !outcome.done();
    network_.finished += outcome.done() && ++completed == work_.requests;
  }
  Outcome transmit(const Packet& header, const ibv_send_wr&, uint32_t, uint32_t size) override {
    transmissions.push_back(network_.now);
    return send(to_, header, size);
  }
  Outcome place(const ibv_send_wr&, uint32_t, Bytes) override { return {}; }

  Outcome admit(const Packet&) override { return {}; }
  Outcome reject(const transport::Nak& nak) override { throw std::logic_error(nak.fault.subject); }
  Outcome take_receive() override {
    if (work_.busy_for == os::Duration()) return Outcome::not_ready(12);
    return network_.elapsed() < work_.busy_for ? Outcome::busy() : Outcome{};
  }
  Outcome fill_receive(uint32_t, Bytes) override { return {}; }
  Outcome complete(const Packet&, uint32_t) override { return {}; }
  Outcome write(uint32_t, uint64_t, Bytes) override { return {}; }
  Outcome execute(const Packet&, uint64_t&) override {
    return work_.busy_tries == 0 ? Outcome{} : (--work_.busy_tries, Outcome::busy());
  }
  Outcome transmit(const Packet& header, uint32_t, uint64_t, uint32_t size) override {
    return send(from_, header, size);
  }

  Network& network_;
  Node& from_;
  Node& to_;
  Work work_;
  Congestion& congestion_;
  ibv_sge sge_{.length = work_.length};
  const ibv_send_wr wr_{.sg_list = &sge_, .num_sge = 1, .opcode = work_.opcode};
  ibv_qp_attr attr_{.path_mtu = IBV_MTU_4096,
                    .dest_qp_num = static_cast<uint32_t>(network_.connections.size()),
                    .max_rd_atomic = 16,
                    .timeout = work_.timeout,
                    .retry_cnt = 7,
                    .rnr_retry = static_cast<uint8_t>(work_.opcode == IBV_WR_SEND ? 7 : 0)};
  Requester requester_{*this, congestion_, attr_};
  Sequencer sequencer_{*this, IBV_QPT_RC, IBV_MTU_4096, 0};
  os::Instant scheduled_ = os::kNever;
};

void Network::connect(Node& from, Node& to, size_t count, const Work& work) {
  for (size_t i = 0; i < count; ++i)
    connections.push_back(std::make_unique<Connection>(*this, from, to, work));
}

// A process reads 160,000 packets a second.
template <class Done>
void Network::run(Done done) {
  for (const os::Instant end = now + 60s; !done(); now += 100us) {
    ASSERT_LT(now, end);
    bool idle = true;
    for (Node& node : nodes_) {
      idle &= node.socket.empty();
      for (int i = 0; i < 16 && !node.socket.empty() && now >= node.stopped_until; ++i) {
        const auto [connection, packet] = node.socket.front();
        node.socket.pop_front();
        connection->deliver(packet);
      }
    }
    if (idle && !timers_.empty()) now = std::max(now, timers_.top().first);
    while (!timers_.empty() && timers_.top().first <= now) {
      const auto [due, connection] = timers_.top();
      timers_.pop();
      connection->expire(due);
    }
  }
}

// For more: HOSTVERBS_SEEDS=100.
TEST(Load, OfThousandsOfQpsOnOneSmallSocketFailsNone) {
  const char* wanted = getenv("HOSTVERBS_SEEDS");
  for (unsigned seed = 0; seed < (wanted ? std::stoul(wanted) : 6); ++seed) {
    Network network(seed);
    Node& hub = network.add_node();
    // The default net.core.rmem_max holds 50 packets of this size.
    hub.capacity = 50 << network.random() % 4;
    network.loss = seed % 3 == 2 ? 2 : 0;
    const size_t spokes = 1 << network.random() % 5;
    const auto length = static_cast<uint32_t>(64 << network.random() % 10);
    for (size_t i = 0; i < spokes; ++i) {
      Node& spoke = network.add_node();
      if (seed % 2 == 0) network.connect(spoke, hub, 4000 / spokes, {.length = length});
      if (seed % 2 == 1) network.connect(hub, spoke, 4000 / spokes, {IBV_WR_RDMA_READ, length});
    }
    network.run([&] { return network.finished + network.failed > 500; });
    hub.stopped_until = network.now + network.random() % 200 * 1ms;
    network.run();
    EXPECT_EQ(network.failed, 0U) << "seed " << seed;
  }
}

TEST(Load, TowardsOneSocketIsBoundedAndSharedFairly) {
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    Network network;
    Node& requester = network.add_node();
    Node& target = network.add_node();
    network.connect(requester, target, 300, {opcode, 16 * kMtu, 1000});
    network.run([&] { return network.elapsed() > 500ms; });
    EXPECT_LE(std::max(requester.fullest, target.fullest), Congestion::kLargestCwnd + 16);
    const auto [least, most] = std::ranges::minmax_element(
        network.connections, {}, [](const auto& connection) { return connection->completed; });
    // The link stays busy, and no QP is more than a turn or two ahead.
    EXPECT_GE((*least)->completed, 12U);
    EXPECT_LE((*most)->completed, (*least)->completed + 8);
  }
}

TEST(Load, OfReadsFromManyPeersIsBoundedTogether) {
  Network network;
  Node& reader = network.add_node();
  for (int i = 0; i < 16; ++i)
    network.connect(reader, network.add_node(), 20, {IBV_WR_RDMA_READ, 16 * kMtu, 20});
  network.run();
  EXPECT_EQ(network.failed, 0U);
  EXPECT_LE(reader.fullest, Congestion::kAllCwnds + 16 * 16);
}

TEST(Load, OnAPeerThatIsGoneFailsInAboutAnAdaptersTime) {
  Network network;
  network.connect(network.add_node(), network.add_node(), 3000, {.peer_is_gone = true});
  network.run([&] { return network.failed > 0; });
  EXPECT_GE(network.elapsed(), 8 * kAckTimeout);
  network.run();
  EXPECT_LT(network.elapsed(), 20 * kAckTimeout);
  for (const auto& connection : network.connections) {
    ASSERT_EQ(connection->status, IBV_WC_RETRY_EXC_ERR);
    ASSERT_GE(connection->transmissions.size(), 8U);
  }
}

TEST(Load, OfQpsThatWaitForEverLeavesRoomForAnother) {
  for (const Work& stuck : {Work{.timeout = 0, .peer_is_gone = true}, Work{IBV_WR_SEND}}) {
    Network network;
    Node& requester = network.add_node();
    Node& target = network.add_node();
    network.connect(requester, target, 50, stuck);
    network.connect(requester, target, 1, {.requests = 2000});
    network.run([&] { return network.finished == 1; });
    EXPECT_LT(network.elapsed(), 1s);  // Alone it takes 50 ms.
  }
}

// Returns the longest that one of 200 requests took, each posted after the last has completed.
os::Duration slowest_request(Network& network, Connection& connection) {
  os::Duration slowest{};
  for (int i = 0; i < 200; ++i) {
    const os::Instant posted = network.now;
    connection.post();
    network.run([&, before = connection.completed] { return connection.completed > before; });
    slowest = std::max(slowest, network.now - posted);
  }
  return slowest;
}

TEST(Load, OfThousandsOfStuckQpsHardlyDelaysOneThatIsAnswered) {
  for (const Work& stuck :
       {Work{.timeout = 0, .peer_is_gone = true}, Work{.peer_is_gone = true},
        Work{.opcode = IBV_WR_RDMA_READ, .length = 16 * kMtu, .timeout = 18, .peer_is_gone = true},
        Work{IBV_WR_SEND}}) {
    Network network;
    Node& requester = network.add_node();
    Node& target = network.add_node();
    network.connect(requester, target, 1, {.length = 16 * kMtu});
    network.run();
    network.connect(requester, target, 2000, stuck);
    // QPs that are not ready each use their first turn, for a round trip.
    EXPECT_LT(slowest_request(network, *network.connections[0]), 200ms);
    EXPECT_LT(slowest_request(network, *network.connections[0]), 5ms);
  }
}

TEST(Load, OfBusyQpsThatLoseTheirPeersFailsInAboutAnAdaptersTimeBesideOthers) {
  Network network;
  network.connect(network.add_node(), network.add_node(), 2000, {.requests = 100'000});
  network.run([&] { return network.elapsed() > 300ms; });
  for (size_t i = 0; i < 2000; ++i) {
    if (i % 100 != 0) network.connections[i]->lose_peer();
  }
  const os::Instant lost = network.now;
  network.run([&] { return network.failed == 1980; });
  EXPECT_LT(network.now - lost, 20 * kAckTimeout);
  for (size_t i = 0; i < 2000; i += 100) EXPECT_GT(network.connections[i]->completed, 200U);
}

TEST(Load, OfReadsIsStillBoundedWhenTheirTargetResumes) {
  constexpr size_t kQps = 1000;
  Network network;
  Node& reader = network.add_node();
  Node& target = network.add_node();
  network.connect(reader, target, kQps, {IBV_WR_RDMA_READ, 16 * kMtu, 4});
  network.run([&] { return network.elapsed() > 50ms; });
  target.stopped_until = network.now + 3 * kAckTimeout;
  network.run();
  EXPECT_EQ(network.failed, 0U);
  // One packet for each probe, beside the cwnd.
  EXPECT_LE(reader.fullest, 3 * kQps + Congestion::kLargestCwnd);
}

TEST(Rto, HasACapWhateverTheRoundTripsWere) {
  Network network;
  Node& target = network.add_node();
  network.connect(network.add_node(), target, 1, {.requests = 100'000, .timeout = 0});
  for (os::Duration pause = 2ms; pause < 5s; pause *= 2) {
    network.run([&, end = network.now + 1ms] { return network.now > end; });
    target.stopped_until = network.now + pause;
    network.run([&] { return network.now > target.stopped_until; });
  }
  network.loss = 100;
  network.run([&, end = network.now + 30s] { return network.now > end; });
  const std::vector<os::Instant>& times = network.connections[0]->transmissions;
  EXPECT_LT(network.now - times.back(), 510ms);
  for (size_t i = 1; i < times.size(); ++i) ASSERT_LT(times[i] - times[i - 1], 510ms);
}

TEST(Retries, AreNotUsedUpByARequesterThatIsStopped) {
  Network network;
  Node& requester = network.add_node();
  network.loss = 100;
  network.connect(requester, network.add_node(), 1, {});
  for (int stops = 0; stops < 3; ++stops) {
    requester.stopped_until = network.now + 5s;
    network.run([&] { return network.now > requester.stopped_until + 1ms; });
  }
  network.loss = 0;
  network.run();
  EXPECT_EQ(network.failed, 0U);
}

TEST(Retries, CountOneForEachTryHoweverLate) {
  const ibv_qp_attr attr{.timeout = 14, .retry_cnt = 3, .rnr_retry = 5};
  for (const auto& [outcome, allowed] :
       {std::pair(Outcome::unanswered({}), 4), std::pair(Outcome::not_ready(12), 5)}) {
    transport::RetryTimer timer;
    int waits = 0;
    for (os::Instant now{1s}; now < timer.note(outcome, attr, now) && waits < 100; now += 1h)
      ++waits;
    EXPECT_EQ(waits, allowed);
  }
}

TEST(Retries, AreNotUsedUpByAnAtomicThatCannotRunYet) {
  Network network;
  network.connect(network.add_node(), network.add_node(), 1,
                  {.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .busy_tries = 2000});
  network.run();
  EXPECT_EQ(network.failed, 0U);
  EXPECT_GT(network.elapsed(), 8 * kAckTimeout);
}

TEST(Retries, AreNotUsedUpByASendThatIsHeldUpForManyRoundTrips) {
  Network network;
  network.connect(network.add_node(), network.add_node(), 1,
                  {.opcode = IBV_WR_SEND_WITH_IMM, .requests = 8, .busy_for = 10ms});
  network.run();
  EXPECT_EQ(network.failed, 0U);
}

TEST(Timers, GoOnAfterOneHasThrown) {
  struct Entry final : TimerQueue::Entry {
    void expire() override {
      if (std::exchange(throws, false)) throw std::bad_alloc();
      expired.release();
    }
    bool throws = false;
    std::binary_semaphore expired{0};
  };
  std::array<Entry, 2> entries;
  entries[0].throws = true;
  std::mutex control;
  os::RobustMutex alive;
  os::EventLoop loop(control, alive);
  TimerQueue timers(loop, [&] {
    timers.expire_due(os::Clock::now());
    timers.set_tick(os::kNever);
  });
  for (Entry& entry : entries) timers.schedule(entry, os::Clock::now());
  for (Entry& entry : entries) EXPECT_TRUE(entry.expired.try_acquire_for(20s));
  loop.stop();
}

TEST(RxLock, ThatIsKeptMakesAPollerSleep) {
  const auto sleeps = [] {
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
  };
  RxLock lock;
  lock.lock();
  const long before = sleeps();
  for (int polls = 0; polls < 2000 && sleeps() == before; ++polls)
    ASSERT_FALSE(lock.try_lock_or_yield());
  EXPECT_GT(sleeps(), before);
  lock.unlock();
  EXPECT_TRUE(lock.try_lock_or_yield());
}

}  // namespace
}  // namespace hv::roce::load
