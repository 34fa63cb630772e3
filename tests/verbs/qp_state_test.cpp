// The QP state machine: which transitions exist, what each takes, and what each state allows.
#include <gtest/gtest.h>

#include <set>

#include "support/peer.hpp"

namespace hv::test {
namespace {

TEST(QpState, ANewQpReportsWhatItWasGiven) {
  const Endpoint self({.send_depth = 5, .recv_depth = 7, .recv_cq_size = 4, .signal_all = true});
  ibv_qp_init_attr asked = self.qp_init_attributes();
  asked.qp_context = &asked;
  const auto qp = own(ibv_create_qp(self.pd, &asked));
  EXPECT_EQ(qp->qp_context, &asked);
  EXPECT_EQ(qp->state, IBV_QPS_RESET);

  ibv_qp_attr attributes{};
  ibv_qp_init_attr initial{};
  ASSERT_EQ(ibv_query_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_CAP, &initial), 0);
  EXPECT_EQ(attributes.qp_state, IBV_QPS_RESET);
  EXPECT_EQ(initial.send_cq, self.cq.get());
  EXPECT_EQ(initial.recv_cq, self.recv_cq());
  EXPECT_EQ(initial.qp_type, IBV_QPT_RC);
  EXPECT_EQ(initial.sq_sig_all, 1);
  for (const ibv_qp_cap& cap : {asked.cap, initial.cap, attributes.cap}) {
    EXPECT_EQ(cap.max_send_wr, 5U);
    EXPECT_EQ(cap.max_recv_wr, 7U);
    EXPECT_GE(cap.max_send_sge, kSges);
    EXPECT_GE(cap.max_recv_sge, kSges);
    EXPECT_GE(cap.max_inline_data, kInlineBytes);
  }
}

TEST(QpState, NumbersAreUniqueOnTheHost) {
  Peer peer;
  Endpoint self;
  std::set<uint32_t> numbers;
  for (int i = 0; i < 300; ++i) {
    numbers.insert({peer.card(peer.add_qp()).qpn, self.card(self.add_qp()).qpn});
  }
  EXPECT_EQ(numbers.size(), 600U);
  EXPECT_GT(*numbers.begin(), 1U);
  EXPECT_LT(*numbers.rbegin(), 0xffffffU);
}

TEST(QpState, AQueryReturnsWhatWasSet) {
  auto [peer, self] = Pair({.mtu = IBV_MTU_1024, .retry_cnt = 5, .rnr_retry = 3});
  const Card remote = peer.card();
  const ibv_qp_attr got = attributes_of(self.qp());
  EXPECT_EQ(got.qp_state, IBV_QPS_RTS);
  EXPECT_EQ(got.path_mtu, IBV_MTU_1024);
  EXPECT_EQ(got.dest_qp_num, remote.qpn);
  EXPECT_EQ(got.rq_psn, remote.psn);
  EXPECT_EQ(got.sq_psn, self.card().psn);
  EXPECT_EQ(got.qp_access_flags, kRemoteAccess);
  EXPECT_EQ(got.timeout, self.options.timeout);
  EXPECT_EQ(got.retry_cnt, 5);
  EXPECT_EQ(got.rnr_retry, 3);
  EXPECT_EQ(got.min_rnr_timer, self.options.min_rnr_timer);
  EXPECT_EQ(got.max_rd_atomic, 4);
  EXPECT_EQ(got.max_dest_rd_atomic, 4);
  EXPECT_EQ(got.port_num, 1);
  EXPECT_EQ(got.ah_attr.grh.dgid.global.interface_id, remote.gid.global.interface_id);
}

void expect_exact_masks(ibv_qp_type type) {
  const Endpoint self({.type = type});
  for (const ibv_qp_state to : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    const ibv_qp_state from = state_of(self.qp());
    Transition step = self.transition(to, self.card());
    // Each required attribute is left out in turn, and each of these is added where it has no
    // place.
    int toggled = (step.mask & ~IBV_QP_STATE) | IBV_QP_SQ_PSN | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN |
                  IBV_QP_PATH_MTU | IBV_QP_TIMEOUT;
    toggled |= type == IBV_QPT_UD ? IBV_QP_ACCESS_FLAGS | IBV_QP_AV : IBV_QP_QKEY;
    for (int bit = 1; bit <= IBV_QP_DEST_QPN; bit <<= 1) {
      if ((toggled & bit) == 0) continue;
      Transition wrong{step.attributes, step.mask ^ bit};
      EXPECT_EQ(wrong.apply(self.qp()), EINVAL) << "to state " << to << ", bit " << bit;
      ASSERT_EQ(state_of(self.qp()), from);
    }
    ASSERT_EQ(step.apply(self.qp()), 0);
    EXPECT_EQ(self.qp()->state, to);
  }
}

TEST(QpState, RcTransitionsTakeTheirOwnAttributes) { expect_exact_masks(IBV_QPT_RC); }
TEST(QpState, UcTransitionsTakeTheirOwnAttributes) { expect_exact_masks(IBV_QPT_UC); }
TEST(QpState, UdTransitionsTakeTheirOwnAttributes) { expect_exact_masks(IBV_QPT_UD); }

TEST(QpState, AConnectedQpMayBeToldThatItHasMigrated) {
  for (const auto type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD}) {
    Endpoint self({.type = type});
    self.connect(self.card(), 0, IBV_QPS_INIT);
    const auto apply = [&](Transition step, ibv_mig_state state = IBV_MIG_MIGRATED) {
      step.attributes.path_mig_state = state;
      step.mask |= IBV_QP_PATH_MIG_STATE;
      return step.apply(self.qp());
    };
    EXPECT_EQ(apply(self.transition(IBV_QPS_RTR, self.card())), EINVAL);
    self.connect(self.card(), 0, IBV_QPS_RTR);
    ASSERT_EQ(apply(self.transition(IBV_QPS_RTS, self.card())), type == IBV_QPT_UD ? EINVAL : 0);
    if (type == IBV_QPT_UD) continue;
    EXPECT_EQ(apply({}), 0);
    EXPECT_EQ(apply({}, IBV_MIG_REARM), EOPNOTSUPP);
    ASSERT_EQ(set_state(self.qp(), IBV_QPS_SQD), 0);
    EXPECT_EQ(apply({}), 0);
    EXPECT_EQ(apply({{.qp_state = IBV_QPS_RTS}, IBV_QP_STATE}), 0);
    EXPECT_EQ(attributes_of(self.qp()).path_mig_state, IBV_MIG_MIGRATED);
  }
}

TEST(QpState, OnlyTheStandardTransitionsExist) {
  Endpoint self;
  const std::set<std::pair<int, int>> forward{{IBV_QPS_RESET, IBV_QPS_INIT},
                                              {IBV_QPS_INIT, IBV_QPS_INIT},
                                              {IBV_QPS_INIT, IBV_QPS_RTR},
                                              {IBV_QPS_RTR, IBV_QPS_RTS},
                                              {IBV_QPS_RTS, IBV_QPS_SQD}};
  for (const auto from : {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_ERR}) {
    for (int number = IBV_QPS_RESET; number <= IBV_QPS_UNKNOWN; ++number) {
      const auto to = static_cast<ibv_qp_state>(number);
      // The specification and Linux disagree on the first; the second takes other attributes.
      if (from == IBV_QPS_RESET && to == IBV_QPS_ERR) continue;
      if (from == IBV_QPS_RTS && to == IBV_QPS_RTS) continue;
      const size_t index = self.add_qp();
      self.connect(self.card(index), index, from);
      ibv_qp* qp = self.qp(index);
      if (from == IBV_QPS_ERR) require_zero(set_state(qp, from), "entering ERR");

      const bool plain = to == IBV_QPS_RESET || to > IBV_QPS_RTS;
      const int result =
          plain ? set_state(qp, to) : self.transition(to, self.card(index), index).apply(qp);
      const bool legal = to == IBV_QPS_RESET || to == IBV_QPS_ERR || forward.contains({from, to});
      EXPECT_EQ(result, legal ? 0 : EINVAL) << from << " to " << to;
      EXPECT_EQ(state_of(qp), legal ? to : from) << from << " to " << to;
    }
  }
}

TEST(QpState, ValuesOutOfRangeAreRefused) {
  Endpoint self;
  const auto attempt = [&](ibv_qp_state to, auto spoil) {
    self.connect(self.card(), 0, static_cast<ibv_qp_state>(to - 1));
    Transition step = self.transition(to, self.card());
    spoil(step.attributes);
    return step.apply(self.qp());
  };
  const ibv_device_attr limits = limits_of(self.context);
  const auto too_deep = [](int limit) { return static_cast<uint8_t>(limit + 1); };
  using A = ibv_qp_attr;
  ASSERT_EQ(attempt(IBV_QPS_INIT, [](A& a) { a.port_num = 0; }), EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_INIT, [](A& a) { a.port_num = 2; }), EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_INIT, [](A& a) { a.pkey_index = 1000; }), EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_RTR, [](A& a) { a.path_mtu = ibv_mtu{}; }), EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_RTR, [](A& a) { a.path_mtu = static_cast<ibv_mtu>(6); }), EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_RTR, [](A& a) { a.ah_attr.grh.sgid_index = 255; }), EINVAL);
  ASSERT_EQ(
      attempt(IBV_QPS_RTR, [&](A& a) { a.max_dest_rd_atomic = too_deep(limits.max_qp_rd_atom); }),
      EINVAL);
  ASSERT_EQ(
      attempt(IBV_QPS_RTS, [&](A& a) { a.max_rd_atomic = too_deep(limits.max_qp_init_rd_atom); }),
      EINVAL);
  ASSERT_EQ(attempt(IBV_QPS_RTS, [](A& a) { a.timeout = 32; }), EINVAL);
}

TEST(QpState, AConnectedQpTakesNewTimersAndAccessFlags) {
  auto [peer, self] = Pair();
  ASSERT_EQ(Transition({{.min_rnr_timer = 3}, IBV_QP_MIN_RNR_TIMER}).apply(self.qp()), 0);
  EXPECT_EQ(attributes_of(self.qp()).min_rnr_timer, 3);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);
  Transition read_only{{.qp_state = IBV_QPS_RTS, .qp_access_flags = IBV_ACCESS_REMOTE_READ},
                       IBV_QP_STATE | IBV_QP_ACCESS_FLAGS};
  ASSERT_EQ(read_only.apply(self.qp()), 0);
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_REM_INV_REQ_ERR);
}

TEST(QpState, ReceivesNeedInitAndSendsNeedRts) {
  Endpoint self;
  EXPECT_EQ(self.try_receive({}), EINVAL);
  EXPECT_EQ(self.try_post({}), EINVAL);
  for (const auto state : {IBV_QPS_INIT, IBV_QPS_RTR}) {
    self.connect(self.card(), 0, state);
    EXPECT_EQ(self.try_receive({}), 0);
    EXPECT_EQ(self.try_post({}), EINVAL);
  }
  EXPECT_TRUE(stays_empty(self.cq));
}

TEST(QpState, AQpInRtrRespondsAndReportsItsFirstMessageOnce) {
  Peer peer;
  Endpoint self;
  self.connect(peer.card(), 0, IBV_QPS_RTR);
  peer.connect(self.card());
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  self.receive({.id = 1});
  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(1));
  const ibv_async_event event = next_event(self.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_COMM_EST);
  EXPECT_EQ(event.element.qp, self.qp());
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
}

TEST(QpState, ErrorFlushesAtOnceAndFlushesWhatIsPostedLater) {
  auto [peer, self] = Pair();
  for (uint64_t id = 0; id < 3; ++id) self.receive({.id = id});
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_ERR), 0);
  for (uint64_t id = 0; id < 3; ++id) {
    ibv_wc completion{};
    ASSERT_EQ(ibv_poll_cq(self.cq, 1, &completion), 1);
    EXPECT_EQ(completion, flushed(id));
    EXPECT_EQ(completion.qp_num, self.qp()->qp_num);
  }
  self.receive({.id = 3});
  EXPECT_EQ(self.next(), flushed(3));
  fill(self.buffer.all(), 1);
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 4, .flags = 0});
  EXPECT_EQ(self.next(), flushed(4));
  EXPECT_TRUE(peer.untouched());
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
}

TEST(QpState, ResetDropsRequestsAndAllowsANewPeer) {
  Peer second;
  auto [first, self] = Pair();
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  self.receive({.id = 1});
  self.post({.id = 2});
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
  join(second, self);
  second.receive({});
  EXPECT_TRUE(second.receives_nothing());

  self.receive({.id = 3});
  EXPECT_EQ(second.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(3));
  fill(self.buffer.part(0, 8), 1);
  EXPECT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS);
  EXPECT_TRUE(second.holds(0, 8, 1));
  EXPECT_TRUE(first.untouched());
}

TEST(QpState, AFailedConnectionWorksAgainAfterReset) {
  auto [peer, self] = Pair();
  for (int round = 0; round < 3; ++round) {
    EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .rkey = ~peer.card().rkey}),
              IBV_WC_REM_ACCESS_ERR);
    ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
    ASSERT_EQ(peer([](Endpoint& e) { return set_state(e.qp(), IBV_QPS_RESET); }), 0);
    join(peer, self);
    peer.receive({.id = 1});
    EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(peer.next(), done(1));
  }
}

TEST(QpState, SqdHoldsNewSendsButStillResponds) {
  auto [peer, self] = Pair();
  Transition drain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                   IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};
  ASSERT_EQ(drain.apply(self.qp()), 0);
  const ibv_async_event event = next_event(self.context);
  EXPECT_EQ(event.event_type, IBV_EVENT_SQ_DRAINED);
  EXPECT_EQ(event.element.qp, self.qp());
  EXPECT_EQ(attributes_of(self.qp()).sq_draining, 0);

  fill(self.buffer.part(0, 8), 1);
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 1});
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_TRUE(peer.untouched());
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ, .offset = 8}), IBV_WC_SUCCESS);

  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RTS), 0);
  EXPECT_EQ(self.next(), done(1));
  EXPECT_TRUE(peer.holds(0, 8, 1));
}

TEST(QpState, APathWithoutAGrhMeansThisHost) {
  auto [peer, self] = Pair({.grh = false});
  peer.receive({.id = 1});
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
}

}  // namespace
}  // namespace hv::test
