// Bad requests on RC: the errno, status and event of hardware, and no stray byte.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

using namespace std::chrono_literals;

constexpr auto kRead = IBV_WR_RDMA_READ;
constexpr auto kWriteWithImmediate = IBV_WR_RDMA_WRITE_WITH_IMM;
constexpr auto kAdd = IBV_WR_ATOMIC_FETCH_AND_ADD;
constexpr auto kSwap = IBV_WR_ATOMIC_CMP_AND_SWP;

// Each error ends a connection, so each case gets a fresh one between the same two processes.
struct Cases : Pair {
  explicit Cases(const Options& of_peer = {}, const Options& of_self = {})
      : Pair(of_peer, of_self) {
    fill(self.buffer.all(), 1);
  }

  size_t fresh() {
    const size_t qp = self.add_qp();
    join(peer, self, peer.add_qp(), qp);
    return qp;
  }

  void expect_failure(const Request& request, ibv_wc_status status) {
    self.post(request);
    const ibv_wc completion = self.next();
    EXPECT_EQ(completion, failed(request.id, status));
    EXPECT_EQ(completion.qp_num, self.qp(request.qp)->qp_num);
    EXPECT_EQ(state_of(self.qp(request.qp)), IBV_QPS_ERR);
    EXPECT_TRUE(holds(self.buffer.all(), 1));
  }

  // The target knows nothing of it.
  void expect_local(Request request, ibv_wc_status status) {
    request.qp = fresh();
    SCOPED_TRACE("case " + std::to_string(request.qp));
    peer.receive({.qp = request.qp});
    expect_failure(request, status);
    EXPECT_EQ(peer.state(request.qp), IBV_QPS_RTS);
    EXPECT_TRUE(peer.untouched());
  }

  // The target's QP fails too, says so, and flushes its receives.
  void expect_remote(Request request, ibv_wc_status status, ibv_event_type event) {
    request.qp = fresh();
    SCOPED_TRACE("case " + std::to_string(request.qp));
    peer.receive({.id = 9, .qp = request.qp});
    expect_failure(request, status);
    peer([=](Endpoint& e) {
      const ibv_async_event got = next_event(e.context);
      EXPECT_EQ(got.event_type, event);
      EXPECT_EQ(got.element.qp, e.qp(request.qp));
      EXPECT_EQ(e.next(), flushed(9));
      EXPECT_EQ(state_of(e.qp(request.qp)), IBV_QPS_ERR);
    });
    EXPECT_TRUE(peer.untouched());
  }

  void expect_denied(const Request& request) {
    expect_remote(request, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
  }

  void expect_invalid(const Request& request) {
    expect_remote(request, IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR);
  }

  // The receive reports the error, and those behind it are flushed.
  void expect_bad_receive(Receive receive, uint32_t length, ibv_wc_status here,
                          ibv_wc_status there) {
    receive.qp = fresh();
    SCOPED_TRACE("case " + std::to_string(receive.qp));
    peer.receive(receive);
    peer.receive({.id = 9, .qp = receive.qp});
    expect_failure({.length = length, .qp = receive.qp}, here);
    EXPECT_EQ(peer.next(), failed(receive.id, there));
    EXPECT_EQ(peer.next(), flushed(9));
    EXPECT_EQ(peer.state(receive.qp), IBV_QPS_ERR);
  }

  ibv_mr in_another_pd_of_the_peer() {
    return peer([](Endpoint& e) {
      return *keep(register_memory(keep(own(ibv_alloc_pd(e.context))), e.buffer.all()));
    });
  }
};

TEST(PostErrors, ARefusedRequestLeavesTheQpWorking) {
  auto [peer, self] = Pair({.send_depth = 1, .recv_depth = 1});
  const ibv_qp_cap cap = attributes_of(self.qp()).cap;
  const auto sges = [&e = self](uint32_t count) { return std::vector(count, e.sge(0, 1)); };
  EXPECT_EQ(self.try_post({}, sges(cap.max_send_sge + 1)), ENOMEM);
  EXPECT_EQ(self.try_post({.length = cap.max_inline_data + 1, .flags = IBV_SEND_INLINE}), ENOMEM);
  // The sum of these lengths wraps round in 32 bits.
  EXPECT_EQ(self.try_post({.flags = IBV_SEND_INLINE}, {self.sge(0, 8), self.sge(0, UINT32_MAX)}),
            ENOMEM);
  EXPECT_EQ(self.try_post({.op = IBV_WR_TSO}), EINVAL);
  EXPECT_EQ(self.try_post({.op = static_cast<ibv_wr_opcode>(13)}), EINVAL);
  EXPECT_EQ(self.try_receive({}, sges(cap.max_recv_sge + 1)), EINVAL);

  EXPECT_EQ(self.try_receive({}, sges(cap.max_recv_sge)), 0);
  EXPECT_EQ(self.try_post({.op = kWrite, .id = 1}, sges(cap.max_send_sge)), 0);
  EXPECT_EQ(self.next(), done(1));
}

TEST(PostErrors, AQpWithAnSrqTakesNoReceivesOfItsOwn) {
  auto [peer, self] = Pair({.srq_depth = 4});
  ibv_recv_wr wr{};
  ibv_recv_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_recv(self.qp(), &wr, &bad), EINVAL);
  EXPECT_EQ(bad, &wr);
  ibv_srq_attr granted{};
  ASSERT_EQ(ibv_query_srq(self.srq, &granted), 0);
  EXPECT_EQ(self.try_receive({}, std::vector(granted.max_sge + 1, self.sge(0, 1))), EINVAL);
}

TEST(LocalErrors, AKeyThatDoesNotCoverTheBuffer) {
  Cases cases;
  const Endpoint& self = cases.self;
  const auto other_pd = own(ibv_alloc_pd(self.context));
  const auto foreign = register_memory(other_pd, self.buffer.all());
  const auto small = register_memory(self.pd, self.buffer.part(8, 8));
  const uint32_t stale = register_memory(self.pd, self.buffer.all())->lkey;
  for (const auto op : {IBV_WR_SEND, kWrite}) {
    for (const uint32_t lkey : {0U, self.mr->lkey ^ 1, self.mr->rkey, foreign->lkey, stale}) {
      cases.expect_local({.op = op, .lkey = lkey}, IBV_WC_LOC_PROT_ERR);
    }
    cases.expect_local({.op = op, .offset = 7, .lkey = small->lkey}, IBV_WC_LOC_PROT_ERR);
    cases.expect_local({.op = op, .offset = 9, .lkey = small->lkey}, IBV_WC_LOC_PROT_ERR);
  }
}

TEST(LocalErrors, AResultNeedsAWritableBuffer) {
  Cases cases({}, {.mr_access = IBV_ACCESS_REMOTE_READ});
  for (const auto op : {kRead, kAdd, kSwap}) cases.expect_local({.op = op}, IBV_WC_LOC_PROT_ERR);
}

TEST(LocalErrors, ABadLaterSgeFailsTheRequest) {
  auto [peer, self] = Pair();
  ASSERT_EQ(self.try_post({.op = kWrite}, {self.sge(0, 8), self.sge(self.buffer.size() - 4, 8)}),
            0);
  EXPECT_EQ(self.next(), failed(0, IBV_WC_LOC_PROT_ERR));
}

TEST(LocalErrors, AnAtomicNeedsEightBytes) {
  Cases cases;
  for (const uint32_t length : {0, 4, 7}) {
    cases.expect_local({.op = kAdd, .length = length, .compare_add = 1}, IBV_WC_LOC_LEN_ERR);
  }
}

TEST(LocalErrors, AnAtomicUsesOnlyItsFirstEightBytes) {
  auto [peer, self] = Pair();
  const auto word = register_memory(self.pd, self.buffer.part(0, 8));
  uint64_t value = 0;
  for (const auto op : {kAdd, kSwap}) {
    // The bytes behind those need not be registered, and take no PSNs.
    for (const uint32_t length : {9U, 64U, 3 * kPage, UINT32_MAX}) {
      self.buffer.word(0) = UINT64_MAX;
      fill(self.buffer.part(8, kPage), 1);
      self.post({.op = op,
                 .length = length,
                 .compare_add = op == kAdd ? 1 : value,
                 .swap = value + 1,
                 .lkey = word->lkey});
      const ibv_wc completion = self.next();
      ASSERT_EQ(completion, done(0));
      EXPECT_EQ(completion.byte_len, 8U);
      EXPECT_EQ(self.buffer.word(0), value++);
      EXPECT_TRUE(holds(self.buffer.part(8, kPage), 1));
    }
  }
  self.buffer.word(0) = self.buffer.word(8) = UINT64_MAX;
  ASSERT_EQ(self.try_post({.op = kAdd}, {self.sge(0, 4), self.sge(4, 12), {.length = 8}}), 0);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(self.buffer.word(0), value);
  EXPECT_EQ(self.buffer.word(8), UINT64_MAX);
  EXPECT_EQ(peer.word(0), value);
}

TEST(LocalErrors, AnAtomicWithABadLkeyStillHappensOnce) {
  for (const Memory memory : {Memory::kPages, Memory::kSharedFile}) {
    Cases cases({.memory = memory});
    cases.expect_failure({.op = kAdd, .compare_add = 5, .lkey = 0}, IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(cases.peer.word(0), 5U);
    cases.expect_failure({.op = kSwap, .compare_add = 5, .swap = 7, .lkey = 0, .qp = cases.fresh()},
                         IBV_WC_LOC_PROT_ERR);
    EXPECT_EQ(cases.peer.word(0), 7U);
    EXPECT_EQ(cases.peer.state(), IBV_QPS_RTS);
  }
}

TEST(LocalErrors, AnAtomicWithABadLkeyWaitsForAStoppedTarget) {
  auto [peer, self] = Pair();
  ASSERT_EQ(self.execute({.op = kAdd, .compare_add = 1}), IBV_WC_SUCCESS);
  {
    const Stopped stopped(peer);
    self.post({.op = kAdd, .compare_add = 5, .lkey = 0});
    EXPECT_TRUE(stays_empty(self.cq));
  }
  EXPECT_EQ(self.next(), failed(0, IBV_WC_LOC_PROT_ERR));
  EXPECT_EQ(peer.word(0), 6U);
}

TEST(LocalErrors, OfAReadOrAnAtomicComeAfterTheTargets) {
  Cases cases;
  for (const auto op : {kRead, kAdd, kSwap}) cases.expect_denied({.op = op, .lkey = 0, .rkey = 0});
  cases.expect_denied({.op = kRead, .length = 3 * kPage, .lkey = 0, .rkey = 0});
  cases.expect_remote({.op = kAdd, .remote_offset = 4, .lkey = 0}, IBV_WC_REM_INV_REQ_ERR,
                      IBV_EVENT_QP_ACCESS_ERR);
  cases.expect_local({.op = kRead, .length = 3 * kPage, .lkey = 0}, IBV_WC_LOC_PROT_ERR);
  cases.expect_local({.op = kWrite, .lkey = 0, .rkey = 0}, IBV_WC_LOC_PROT_ERR);
}

TEST(LocalErrors, TheQpsOwnReceivesAreFlushed) {
  auto [peer, self] = Pair({.recv_cq_size = 4});
  self.receive({.id = 1});
  EXPECT_EQ(self.execute({.lkey = 0}), IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(self.next_receive(), flushed(1));
}

TEST(RemoteErrors, AKeyThatIsNotTheRegions) {
  Cases cases;
  const ibv_mr real = cases.peer.expose(0, kPage);
  const uint32_t foreign = cases.in_another_pd_of_the_peer().rkey;
  for (const auto op : {kWrite, kRead, kAdd}) {
    for (const uint32_t rkey : {0U, UINT32_MAX, real.rkey ^ 1, real.lkey, foreign}) {
      cases.expect_denied({.op = op, .compare_add = 1, .rkey = rkey});
    }
  }
}

TEST(RemoteErrors, ARangeThatLeavesTheRegion) {
  Cases cases;
  const ibv_mr region = cases.peer.expose(kPage, 2 * kPage);
  const uint64_t base = cases.peer.card().address;
  for (const auto op : {kWrite, kRead}) {
    for (const uint64_t offset : {uint64_t{kPage - 1}, uint64_t{3 * kPage - 7}, -base, -base - 4}) {
      cases.expect_denied({.op = op, .remote_offset = offset, .rkey = region.rkey});
    }
    cases.expect_denied(
        {.op = op, .length = 2 * kPage + 1, .remote_offset = kPage, .rkey = region.rkey});
  }
  cases.expect_denied(
      {.op = kAdd, .remote_offset = 3 * kPage, .compare_add = 1, .rkey = region.rkey});
}

TEST(RemoteErrors, ARegionWithoutTheAccess) {
  Cases cases;
  const auto without = [&](unsigned flag) {
    return cases.peer.expose(0, kPage, kFullAccess & ~flag).rkey;
  };
  cases.expect_denied({.op = kWrite, .rkey = without(IBV_ACCESS_REMOTE_WRITE)});
  cases.expect_denied({.op = kRead, .rkey = without(IBV_ACCESS_REMOTE_READ)});
  cases.expect_denied({.op = kAdd, .compare_add = 1, .rkey = without(IBV_ACCESS_REMOTE_ATOMIC)});
  cases.expect_denied({.op = kSwap, .swap = 1, .rkey = without(IBV_ACCESS_REMOTE_ATOMIC)});
}

TEST(RemoteErrors, AQpWithoutTheAccess) {
  Cases cases;
  for (const auto& [op, flag] : {std::pair{kWrite, IBV_ACCESS_REMOTE_WRITE},
                                 {kRead, IBV_ACCESS_REMOTE_READ},
                                 {kAdd, IBV_ACCESS_REMOTE_ATOMIC}}) {
    cases.peer([access = kRemoteAccess & ~flag](Endpoint& e) { e.options.qp_access = access; });
    cases.expect_invalid({.op = op, .compare_add = 1});
  }
}

TEST(RemoteErrors, AResponderWithoutReadResources) {
  Cases cases({.max_dest_rd_atomic = 0});
  cases.expect_invalid({.op = kRead});
  cases.expect_invalid({.op = kAdd, .compare_add = 1});
  EXPECT_EQ(cases.self.execute({.op = kWrite}), IBV_WC_SUCCESS);
}

TEST(RemoteErrors, DifferentMtusFailAboveTheSmaller) {
  Cases cases({.mtu = IBV_MTU_1024});
  cases.expect_invalid({.op = kWrite, .length = 1025});
  EXPECT_EQ(cases.self.execute({.op = kWrite, .length = 1024}), IBV_WC_SUCCESS);
}

TEST(RemoteErrors, AMisalignedAtomic) {
  Cases().expect_remote({.op = kAdd, .remote_offset = 4, .compare_add = 1}, IBV_WC_REM_INV_REQ_ERR,
                        IBV_EVENT_QP_ACCESS_ERR);
}

TEST(RemoteErrors, AWriteWithImmediateOfOnePacketFailsItsReceive) {
  Cases cases;
  const uint32_t small = cases.peer.expose(0, 4).rkey;
  for (const uint32_t rkey : {0U, small}) {
    for (const uint32_t length : {8U, 4096U}) {
      const size_t qp = cases.fresh();
      cases.peer.receive({.id = 1, .qp = qp});
      cases.peer.receive({.id = 2, .qp = qp});
      cases.expect_failure({.op = kWriteWithImmediate, .length = length, .rkey = rkey, .qp = qp},
                           IBV_WC_REM_ACCESS_ERR);
      EXPECT_EQ(cases.peer.next(), failed(1, IBV_WC_LOC_ACCESS_ERR));
      EXPECT_EQ(cases.peer.next(), flushed(2));
      EXPECT_EQ(cases.peer.state(qp), IBV_QPS_ERR);
    }
  }
  EXPECT_FALSE(cases.peer([](Endpoint& e) { return readable(e.context->async_fd, 0ms); }));
  // The first packet of a longer one is that of a plain write.
  cases.expect_denied({.op = kWriteWithImmediate, .length = 4097, .rkey = small});
}

TEST(RemoteErrors, AWriteWithImmediateWaitsForTheReceiveThatItFails) {
  auto [peer, self] = Pair({.srq_depth = 1});
  self.post({.op = kWriteWithImmediate, .rkey = 0});
  EXPECT_TRUE(stays_empty(self.cq));
  peer.receive({.id = 1});
  EXPECT_EQ(self.next(), failed(0, IBV_WC_REM_ACCESS_ERR));
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_LOC_ACCESS_ERR));
}

TEST(RemoteErrors, OnUcAWriteWithImmediateIsDroppedAndLeavesTheReceive) {
  auto [peer, self] = Pair({.type = IBV_QPT_UC});
  peer.receive({.id = 1});
  EXPECT_EQ(self.execute({.op = kWriteWithImmediate, .rkey = 0}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
}

TEST(ReceiveErrors, ABadKeyOrAShortBuffer) {
  Cases cases;
  const uint32_t read_only = cases.peer.expose(0, kPage, 0).lkey;
  const uint32_t foreign = cases.in_another_pd_of_the_peer().lkey;
  const uint32_t tiny = cases.peer.expose(0, 4, IBV_ACCESS_LOCAL_WRITE).lkey;
  for (const uint32_t length : {8, 500}) {
    for (const uint32_t lkey : {0U, read_only, foreign, tiny}) {
      cases.expect_bad_receive({.id = 1, .lkey = lkey}, length, IBV_WC_REM_OP_ERR,
                               IBV_WC_LOC_PROT_ERR);
    }
  }
  EXPECT_TRUE(cases.peer.untouched());
  for (const uint32_t room : {0U, 7U, 500U, 2 * kPage}) {
    cases.expect_bad_receive({.id = 1, .length = room}, room + 1, IBV_WC_REM_INV_REQ_ERR,
                             IBV_WC_LOC_LEN_ERR);
    EXPECT_TRUE(cases.peer.holds(room, kPage, 0));
  }
}

TEST(ReceiveErrors, TheSameInLocalOnlyMemory) {
  Cases cases({.mr_access = IBV_ACCESS_LOCAL_WRITE});
  cases.expect_bad_receive({.lkey = 0}, 8, IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR);
  cases.expect_bad_receive({.length = 7}, 8, IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR);
  EXPECT_TRUE(cases.peer.holds(7, kPage, 0));
}

TEST(ReceiveErrors, ARegionDeregisteredAfterThePost) {
  auto [peer, self] = Pair({.mr_access = IBV_ACCESS_LOCAL_WRITE});
  peer.receive({.id = 1});
  peer([](Endpoint& e) { e.mr.reset(); });
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({}), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_LOC_PROT_ERR));
  EXPECT_TRUE(peer.untouched());
}

TEST(Rnr, NoRetriesFailAtOnceAndSpareTheTarget) {
  Cases cases({}, {.rnr_retry = 0});
  for (const auto op : {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    const size_t qp = cases.fresh();
    cases.expect_failure({.op = op, .qp = qp}, IBV_WC_RNR_RETRY_EXC_ERR);
    EXPECT_EQ(cases.peer.state(qp), IBV_QPS_RTS);
  }
}

TEST(Rnr, RetriesAreSpacedByTheTargetsTimer) {
  // Code 20 stands for 10.24 ms, and the requester's own code for 0.01 ms.
  Cases cases({.min_rnr_timer = 20}, {.rnr_retry = 3, .min_rnr_timer = 1});
  const auto start = Clock::now();
  cases.expect_failure({}, IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_GE(Clock::now() - start, 3 * 10240us);
}

TEST(Rnr, SevenRetriesMeanForEver) {
  // Neither seven timer periods nor the transport timeout may end the wait.
  auto [peer, self] = Pair({.srq_depth = 1, .min_rnr_timer = 1}, {.timeout = 14, .retry_cnt = 0});
  self.post({.id = 1});
  for (int i = 0; i < 10; ++i) ASSERT_TRUE(stays_empty(self.cq));
  peer.receive({.id = 2});
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(peer.next(), done(2));
}

TEST(Rnr, ALateReceiveWithinTheRetriesIsUsed) {
  // Code 0 stands for 655 ms.
  auto [peer, self] = Pair({.rnr_retry = 6, .min_rnr_timer = 0});
  self.post({.id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  peer.receive({});
  EXPECT_EQ(self.next(), done(1));
}

// Three tries of 4.096 us * 2^10.
const Options kImpatient{.timeout = 10, .retry_cnt = 2};

// `prepare` gets both ends in RESET and returns the card that the requester is to use.
void expect_timeout(Card (*prepare)(Peer&, const Endpoint&)) {
  Peer peer;
  Endpoint self(kImpatient);
  fill(self.buffer.all(), 1);
  self.connect(prepare(peer, self));
  ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
  const auto start = Clock::now();
  self.post({.op = kWrite, .id = 1});
  self.post({.op = kWrite, .id = 2});
  // The timer must run while the application sleeps.
  EXPECT_TRUE(readable(self.channel->fd, kDeadline));
  EXPECT_EQ(self.next(), failed(1, IBV_WC_RETRY_EXC_ERR));
  EXPECT_GE(Clock::now() - start, 3 * 4096ns * 1024);
  EXPECT_EQ(self.next(), flushed(2));
  EXPECT_TRUE(peer.untouched());
}

TEST(Retry, TheTargetIsNotReady) {
  expect_timeout([](Peer& peer, const Endpoint& self) {
    peer.connect(self.card(), 0, IBV_QPS_INIT);
    return peer.card();
  });
}

TEST(Retry, TheTargetIsInError) {
  expect_timeout([](Peer& peer, const Endpoint& self) {
    peer.connect(self.card());
    peer([](Endpoint& e) { EXPECT_EQ(set_state(e.qp(), IBV_QPS_ERR), 0); });
    return peer.card();
  });
}

TEST(Retry, TheTargetWasDestroyed) {
  expect_timeout([](Peer& peer, const Endpoint& self) {
    peer.connect(self.card());
    const Card card = peer.card();
    peer.add_qp();
    peer([](Endpoint& e) { e.links[0].qp.reset(); });
    return card;
  });
}

TEST(Retry, TheTargetIsPairedWithAnotherQp) {
  if (on_the_wire()) GTEST_SKIP() << "a packet does not name the QP that sent it";
  expect_timeout([](Peer& peer, const Endpoint& self) {
    Card other = self.card();
    other.qpn = peer.card(peer.add_qp()).qpn;
    peer.connect(other);
    return peer.card();
  });
}

TEST(Retry, TheSequenceNumbersDisagree) {
  expect_timeout([](Peer& peer, const Endpoint& self) {
    Card card = self.card();
    card.psn -= 100;
    peer.connect(card);
    return peer.card();
  });
}

TEST(Retry, ATargetThatGetsReadyInTimeIsReached) {
  Peer peer;
  Endpoint self;
  self.connect(peer.card());
  self.post({.op = kWrite, .id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  peer.connect(self.card());
  EXPECT_EQ(self.next(), done(1));
}

TEST(Retry, TimeoutZeroWaitsForEver) {
  Peer peer;
  Endpoint self({.timeout = 0, .retry_cnt = 0});
  self.connect(peer.card());
  self.post({.op = kWrite, .id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  EXPECT_EQ(self.next(), flushed(1));
}

}  // namespace
}  // namespace hv::test
