// A requester that is stopped in the middle of a request to private memory delays no call of its
// target. When it resumes, it harms nothing that the target has revoked or made since.
#include <gtest/gtest.h>

#include <array>
#include <csignal>
#include <future>

#include "promises/controlled_peer.hpp"

namespace hv::test {
namespace {

struct Interrupted {
  const char* name;
  ibv_wr_opcode opcode;
  uint32_t length;
  bool srq;
  int earlier = 2;  // Requests of the same kind before it.
};

constexpr std::array<Interrupted, 8> kInterrupted{{
    {"SendInTheCqe", IBV_WR_SEND, 16, false},
    {"HotSendInTheCqe", IBV_WR_SEND, 16, false, kSendsUntilHot},
    {"SendInTheCqeToAnSrq", IBV_WR_SEND, 16, true},
    {"SendInACell", IBV_WR_SEND, 1000, false},
    {"StreamingSendToAnSrq", IBV_WR_SEND, 20'000, true},
    {"LongSend", IBV_WR_SEND, 140'000, false},
    {"Write", kWrite, 256, false},
    {"WriteWithImmediateToAnSrq", IBV_WR_RDMA_WRITE_WITH_IMM, 256, true},
}};

// The test is the target. Each trial has a context of its own, which a neighbour's outlives.
class Straggler : public testing::TestWithParam<Interrupted> {
 protected:
  static constexpr uint32_t kBytes = 140'000;
  static constexpr uint32_t kDepth = 4;
  static constexpr uint32_t kMessage = 1;
  static constexpr uint32_t kReused = 2;
  static constexpr uint32_t kNeighbours = 3;

  static const Interrupted& kind() { return GetParam(); }
  static bool has_srq() { return GetParam().srq; }
  static bool takes_a_receive() { return kind().opcode != kWrite; }
  static Request request() { return {.op = kind().opcode, .length = kind().length}; }
  static Options target_options() {
    return {.recv_depth = kDepth,
            .srq_depth = has_srq() ? kDepth : 0,
            .cq_size = 2 * kDepth,
            .bytes = kBytes};
  }

  void SetUp() override {
    if (!may_trace()) GTEST_SKIP() << "ptrace is not allowed";
    client.emplace(Options{.bytes = kBytes, .timeout = 6, .retry_cnt = 1});
    client->fill(0, kBytes, kMessage);
    neighbour.emplace();
    fill(neighbour->buffer.all(), kNeighbours);
  }

  // `revoke` runs while the client is stopped, and `check` once its request has completed.
  void at_each_stop(auto revoke, auto check) {
    const auto trial = [&](auto stop_in_a_request) {
      connect();
      stop_in_a_request();
      std::future<void> calls = std::async(std::launch::async, [&] {
        revoke();
        landed = holds(target->buffer.part(0, kind().length), kMessage);
        fill(target->buffer.all(), kReused);
      });
      EXPECT_EQ(calls.wait_for(kDeadline), std::future_status::ready) << "the target is held up";
      client->resume();
      calls.get();
      status = client->result<ibv_wc_status>();
      if (status == IBV_WC_SUCCESS) {
        EXPECT_TRUE(landed) << "a request succeeded, and was not delivered";
      }
      check();
      EXPECT_TRUE(holds(target->buffer.all(), kReused)) << "bytes came after the revocation";
    };
    at_many_instructions(kind().length > kPage ? 4 : 8, [&](uint32_t steps) {
      trial([&] { steps = client->post_and_stop(request(), steps); });
      return steps;
    });
    if (kind().opcode == IBV_WR_SEND && kind().length <= kPage) return;
    // The others take more instructions than can be stepped through.
    std::mt19937 random = seeded_random();
    for (uint32_t round = 0; round < rounds(6) && !HasFailure(); ++round) {
      trial([&] {
        client->launch(
            [posted = request(), delay = 1 + random() % (6000 + kind().length / 8)](Endpoint& e) {
              signal_myself_in(SIGSTOP, static_cast<long>(delay));
              return e.execute(posted);
            });
        client->await_stop();
      });
    }
  }

  // Leaves warm paths, a buffer of zeros and a full receive queue.
  void connect() {
    target.emplace(target_options());
    // New queues, since a lock that has lost its bias takes ever longer to get another.
    (*client)([](Endpoint& e) {
      e.links.clear();
      e.cq = own(ibv_create_cq(e.context, 4, nullptr, nullptr, 0), "ibv_create_cq");
      e.add_qp();
    });
    join(*client, *target);
    for (int i = 0; i < kind().earlier; ++i) {
      if (takes_a_receive()) target->receive({.length = kBytes});
      require_zero(client->execute(request()), "a first request");
      if (takes_a_receive()) require_zero(target->next().status, "a first receive");
    }
    fill(target->buffer.all(), 0);
    for (uint64_t id = 0; id < kDepth; ++id) target->receive({.id = id, .length = kBytes});
  }

  void connect_neighbour(Endpoint& to, size_t qp = 0) {
    require_zero(set_state(neighbour->qp(), IBV_QPS_RESET), "resetting");
    join(*neighbour, to, 0, qp);
  }

  // The target's completions so far. One that succeeded must have had its bytes.
  uint32_t drain() {
    uint32_t count = 0;
    received = 0;
    for (ibv_wc wc{}; count <= kDepth && ibv_poll_cq(target->cq, 1, &wc) == 1; ++count) {
      EXPECT_TRUE(wc.status != IBV_WC_SUCCESS || landed);
      received += wc.status == IBV_WC_SUCCESS;
    }
    return count;
  }

  // That many of the SRQ's receives are still there for another QP.
  void expect_srq_to_hold(uint32_t count) {
    connect_neighbour(*target, target->add_qp());
    std::set<uint64_t> ids;
    for (uint32_t i = 0; i < count; ++i) {
      ASSERT_EQ(neighbour->execute({.length = 0}), IBV_WC_SUCCESS);
      const ibv_wc wc = target->next();
      EXPECT_EQ(wc.status, IBV_WC_SUCCESS);
      EXPECT_EQ(wc.qp_num, target->links.back().qp->qp_num);
      EXPECT_TRUE(ids.insert(wc.wr_id).second) << "a receive was used twice";
    }
  }

  // A QP whose receives were posted while the client was stopped has them all, and no message.
  void post_new_receives(const Endpoint& owner) {
    recv_area_mr = register_memory(owner.pd, recv_area.all());
    fill(recv_area.all(), 0);
    for (uint64_t id = 0; id < kDepth; ++id) {
      const ibv_sge sge{address_of(recv_area.data()), kBytes, recv_area_mr->lkey};
      require_zero(owner.try_receive({.id = id}, {sge}), "posting a receive");
    }
  }

  void expect_new_receives_unharmed(const Endpoint& owner) {
    ibv_wc wc{};
    EXPECT_EQ(ibv_poll_cq(owner.cq, 1, &wc), 0);
    EXPECT_TRUE(holds(recv_area.all(), 0));
    for (uint64_t id = 0; id < kDepth; ++id) {
      const uint32_t length = id % 2 == 0 ? 16 : 1000;
      ASSERT_EQ(neighbour->execute({.length = length}), IBV_WC_SUCCESS);
      ASSERT_EQ(owner.next(), done(id));
      EXPECT_TRUE(holds(recv_area.part(0, length), kNeighbours));
      fill(recv_area.part(0, length), 0);
    }
    recv_area_mr.reset();
  }

  std::optional<ControlledPeer> client;
  std::optional<Endpoint> neighbour;
  std::optional<Endpoint> target;
  std::optional<Endpoint> successor;
  Buffer recv_area{kBytes};
  Owned<ibv_mr> recv_area_mr;
  // Of the latest trial.
  bool landed = false;  // The request's bytes were in place when the revocation returned.
  ibv_wc_status status = IBV_WC_SUCCESS;
  uint32_t received = 0;
};

TEST_P(Straggler, OutlastsDeregistration) {
  at_each_stop([&] { target->mr.reset(); },
               [&] {
                 EXPECT_LE(drain(), kDepth);
                 if (status == IBV_WC_SUCCESS && takes_a_receive()) {
                   EXPECT_EQ(received, 1U);
                 }
               });
}

TEST_P(Straggler, OutlastsTheQpsError) {
  at_each_stop([&] { EXPECT_EQ(set_state(target->qp(), IBV_QPS_ERR), 0); },
               [&] {
                 const uint32_t completed = drain();
                 if (status == IBV_WC_SUCCESS && takes_a_receive()) {
                   EXPECT_EQ(received, 1U);
                 }
                 if (has_srq()) return expect_srq_to_hold(kDepth - completed);
                 EXPECT_EQ(completed, kDepth);
               });
}

TEST_P(Straggler, OutlastsAResetAndANewConnection) {
  at_each_stop(
      [&] {
        EXPECT_EQ(set_state(target->qp(), IBV_QPS_RESET), 0);
        connect_neighbour(*target);
        if (!has_srq()) post_new_receives(*target);
      },
      [&] {
        if (!has_srq()) return expect_new_receives_unharmed(*target);
        // A reset drops the completion of a message that has arrived.
        EXPECT_EQ(drain(), 0U);
        expect_srq_to_hold(kDepth - (landed && takes_a_receive()));
      });
}

TEST_P(Straggler, OutlastsItsQueuesAndHarmsNoNewOnes) {
  at_each_stop(
      [&] {
        successor.reset();
        target->links.clear();
        target->srq.reset();
        target->cq.reset();
        successor.emplace(target_options());
        connect_neighbour(*successor);
        post_new_receives(*successor);
      },
      [&] { expect_new_receives_unharmed(*successor); });
}

INSTANTIATE_TEST_SUITE_P(InA, Straggler, testing::ValuesIn(kInterrupted),
                         [](const auto& test) { return test.param.name; });

void expect_atomics_beside_a_stopped_client(Memory memory) {
  if (!may_trace()) GTEST_SKIP() << "ptrace is not allowed";
  constexpr Request kIncrement{.op = kAdd, .compare_add = 1};
  Peer server({.memory = memory});
  ControlledPeer stopped;
  Endpoint self;
  join(server, stopped);
  join(server, self, server.add_qp());
  uint64_t count = 0;
  for (; count < 2; ++count) ASSERT_EQ(stopped.execute(kIncrement), IBV_WC_SUCCESS);
  at_many_instructions(16, [&](uint32_t steps) {
    const uint32_t taken = stopped.post_and_stop(kIncrement, steps);
    EXPECT_EQ(self.execute(kIncrement), IBV_WC_SUCCESS);
    stopped.resume();
    EXPECT_EQ(stopped.result<ibv_wc_status>(), IBV_WC_SUCCESS);
    const std::set found{self.buffer.word(0), stopped.word(0)};
    EXPECT_EQ(found, (std::set{count, count + 1}));
    count += 2;
    return taken;
  });
  EXPECT_EQ(server.word(0), count);
}

TEST(StoppedAtomicClient, HoldsUpNoOtherOnPrivateMemory) {
  expect_atomics_beside_a_stopped_client(Memory::kPages);
}
TEST(StoppedAtomicClient, HoldsUpNoOtherOnAFile) {
  expect_atomics_beside_a_stopped_client(Memory::kSharedFile);
}

// One requester's QPs share hazard pointers, so it finds one target's cancellation at the next.
TEST(ACancellation, ByOneTargetHoldsUpNoRequestToAnother) {
  constexpr uint32_t kLong = 16 << 20;
  Peer revoking({.bytes = kLong, .memory = Memory::kSharedFile});
  Peer stopped;
  Endpoint self({.bytes = kLong});
  join(revoking, self);
  join(stopped, self, 0, self.add_qp());
  fill(self.buffer.all(), 1);
  for (int i = 0; i < 4; ++i) stopped.receive({.length = 8});
  for (int i = 0; i < 3; ++i) {
    ASSERT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
    ASSERT_EQ(self.execute({.qp = 1}), IBV_WC_SUCCESS);
  }
  const Stopped held(stopped);
  const Apart apart(revoking.pid());
  revoking.launch([](Endpoint& e) {
    const auto landed = [&](size_t at) {
      return __atomic_load_n(&e.buffer.word(at), __ATOMIC_RELAXED) != 0;
    };
    EXPECT_TRUE(eventually([&] { return landed(2 * kPage) || landed(kLong - 2 * kPage); }));
    e.mr.reset();
  });
  self.execute({.op = kWrite, .length = kLong});
  revoking.result();
  EXPECT_EQ(self.execute({.qp = 1}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.op = kWrite, .remote_offset = kPage, .qp = 1}), IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace hv::test
