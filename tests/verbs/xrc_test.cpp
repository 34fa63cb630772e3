// XRC: one connection reaches the SRQs of several processes.
#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>

#include <thread>

#include "support/peer.hpp"
#include "support/xrc.hpp"

namespace hv::test {
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

ibv_qp* open_target(const Endpoint& e, uint32_t qpn) {
  ibv_qp_open_attr attr{
      .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
      .qp_num = qpn,
      .xrcd = e.xrcd,
      .qp_type = IBV_QPT_XRC_RECV};
  return ibv_open_qp(e.context, &attr);
}

// We send to a QP of `near`, whose domain `far` has opened too.
class Xrc : public testing::Test {
 protected:
  Xrc() { join(near, self); }

  static uint32_t enter(Peer& peer, int fd) {
    return peer([=](Endpoint& e) { return enter_domain(e, fd); });
  }

  File file{tmpfile(), fclose};
  Peer near;
  Peer far;
  const uint32_t near_srq = enter(near, fileno(file.get()));
  const uint32_t far_srq = enter(far, fileno(file.get()));
  Endpoint self{{.type = IBV_QPT_XRC_SEND}};
};

TEST_F(Xrc, EachRequestUsesTheReceivesAndTheMemoryOfItsSrq) {
  for (const uint32_t length : {8U, 3 * kPage}) {
    for (const auto& [peer, srqn] : {std::pair(&near, near_srq), std::pair(&far, far_srq)}) {
      fill(self.buffer.part(0, length), srqn);
      self.post({.op = IBV_WR_SEND_WITH_IMM, .length = length, .immediate = 7, .srqn = srqn});
      peer->receive({.id = srqn, .length = length});
      EXPECT_EQ(self.next(), done(0));
      const ibv_wc received = peer->next();
      EXPECT_EQ(received, done(srqn));
      EXPECT_EQ(received.qp_num, near.card().qpn);
      EXPECT_EQ(received.byte_len, length);
      EXPECT_EQ(received.wc_flags, IBV_WC_WITH_IMM);
      EXPECT_TRUE(peer->holds(0, length, srqn));
    }
  }
  self.links[0].remote = far.card();
  fill(self.buffer.part(0, 2 * kPage), 1);
  EXPECT_EQ(self.execute({.op = kWrite, .length = 2 * kPage, .srqn = far_srq}), IBV_WC_SUCCESS);
  EXPECT_EQ(
      self.execute(
          {.op = IBV_WR_RDMA_READ, .length = 2 * kPage, .offset = 4 * kPage, .srqn = far_srq}),
      IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(4 * kPage, 2 * kPage), 1));
  EXPECT_EQ(self.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD,
                          .remote_offset = 8 * kPage,
                          .compare_add = 3,
                          .srqn = far_srq}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(far.word(8 * kPage), 3U);
  EXPECT_EQ(self.execute({.op = kWrite, .srqn = near_srq}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Xrc, WakesTheOwnerOfTheSrq) {
  far.receive({});
  far([](Endpoint& e) { EXPECT_EQ(ibv_req_notify_cq(e.cq, 0), 0); });
  EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_SUCCESS);
  EXPECT_TRUE(far([](Endpoint& e) { return readable(e.channel->fd, kDeadline); }));
}

TEST_F(Xrc, AnSrqOfAnotherDomainIsRefused) {
  far([](Endpoint& e) { e.links[0].qp.reset(), e.srq.reset(); });
  const uint32_t foreign = enter(far, -1);
  far.receive({});
  EXPECT_EQ(self.execute({.srqn = foreign}), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(near.next_event(), IBV_EVENT_QP_REQ_ERR);
  EXPECT_TRUE(far.receives_nothing());
}

TEST_F(Xrc, AnSrqWhoseProcessHasEndedIsRefused) {
  EXPECT_EQ(self.execute({.op = kWrite, .length = 0, .srqn = far_srq}), IBV_WC_SUCCESS);
  far.kill();
  EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Xrc, AnSrqWhoseProcessIsSlowToAnswerIsWaitedFor) {
  far.receive({.id = 1});
  far.stop();
  self.post({.srqn = far_srq});
  std::this_thread::sleep_for(std::chrono::milliseconds(2200));  // Past the time for a greeting.
  far.resume();
  EXPECT_EQ(self.next(), done(0));
  EXPECT_EQ(far.next(), done(1));
}

TEST_F(Xrc, AnAtomicOutlastsItsRetriesWhileTheSrqsProcessIsStopped) {
  if (!on_the_wire()) GTEST_SKIP() << "only packets can go unanswered";
  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
  self.options.timeout = 15;  // Eight of these take 1.07 s.
  self.options.rnr_retry = 0;
  self.connect(near.card());
  self.aim_at(far.expose(0, 8));
  // The first time, the two processes of the target have yet to meet.
  for (uint64_t sum = 1; sum <= 2; ++sum) {
    far.stop();
    self.post({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1, .srqn = far_srq});
    std::this_thread::sleep_for(std::chrono::milliseconds(1200));
    far.resume();
    ASSERT_EQ(self.next(), done(0));
    EXPECT_EQ(far.word(0), sum);
  }
}

TEST_F(Xrc, AnOverrunOfItsCqFailsTheSrq) {
  far([](Endpoint& e) { EXPECT_EQ(ibv_resize_cq(e.cq, 1), 0); });
  for (int i = 0; i < 2; ++i) far.receive({});
  EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(far.next_event(), IBV_EVENT_CQ_ERR);
  EXPECT_EQ(far.next_event(), IBV_EVENT_SRQ_ERR);
}

TEST_F(Xrc, ReceivesThatArePostedOrUnpolledSurviveAResize) {
  for (uint64_t id = 0; id < 4; ++id) far.receive({.id = id});
  EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_SUCCESS);
  far([](Endpoint& e) {
    ibv_srq_attr larger{.max_wr = 64};
    EXPECT_EQ(ibv_modify_srq(e.srq, &larger, IBV_SRQ_MAX_WR), 0);
    EXPECT_EQ(ibv_resize_cq(e.cq, 1000), 0);
  });
  far.receive({.id = 4});
  for (int i = 0; i < 4; ++i) EXPECT_EQ(self.execute({.srqn = far_srq}), IBV_WC_SUCCESS);
  for (uint64_t id = 0; id < 5; ++id) EXPECT_EQ(far.next(), done(id));
}

TEST_F(Xrc, TheReceiveOfAnUnfinishedMessageIsFlushedEvenDuringAResize) {
  ASSERT_EQ(mmap(self.buffer.data() + kPage, kPage, PROT_NONE,
                 MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
            self.buffer.data() + kPage);
  const auto resize_until_a_completion = [](Endpoint& e) {
    ibv_wc wc{};
    eventually([&] {
      for (int i = 0; i < 100; ++i) require_zero(ibv_resize_cq(e.cq, 16), "ibv_resize_cq");
      return ibv_poll_cq(e.cq, 1, &wc) == 1;
    });
    return wc;
  };
  for (uint64_t id = 0; id < 40; ++id) {
    ASSERT_EQ(self.execute({.op = kWrite, .length = 0, .srqn = far_srq}), IBV_WC_SUCCESS);
    const uint32_t psn = attributes_of(self.qp()).sq_psn;
    far.receive({.id = id, .length = 2 * kPage});
    // The message's first page takes the receive, and its second is gone. On the local link the
    // sender then gives the receive up, and on the wire the target's reset does.
    if (!on_the_wire()) far.launch(resize_until_a_completion);
    ASSERT_EQ(self.execute({.length = 2 * kPage, .srqn = far_srq}), IBV_WC_LOC_PROT_ERR);
    if (on_the_wire()) {
      ASSERT_TRUE(near([=](Endpoint& e) {
        return eventually([&] { return attributes_of(e.qp()).rq_psn != psn; });
      }));
      far.launch(resize_until_a_completion);
    }
    near([](Endpoint& e) { EXPECT_EQ(set_state(e.qp(), IBV_QPS_RESET), 0); });
    ASSERT_EQ(far.result<ibv_wc>(), flushed(id));
    ASSERT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0);
    join(near, self);
  }
}

TEST_F(Xrc, AReceivingQpLastsAsLongAsAHandleOfItsContext) {
  const uint32_t qpn = near.card().qpn;
  far([=](Endpoint& e) {
    const auto handle = own(open_target(e, qpn));
    EXPECT_EQ(state_of(handle), IBV_QPS_RTS);
    EXPECT_EQ(set_state(handle, IBV_QPS_ERR), EOPNOTSUPP);
    EXPECT_EQ(refusal(open_target(e, qpn + 100)), EINVAL);
  });
  near([=](Endpoint& e) { e.links[0].qp = own(open_target(e, qpn)); });
  EXPECT_EQ(self.execute({.op = kWrite, .srqn = near_srq}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.op = kWrite, .srqn = qpn}), IBV_WC_REM_INV_REQ_ERR);
  near([=](Endpoint& e) {
    EXPECT_EQ(next_event(e.context).element.qp, e.qp());
    EXPECT_EQ(set_state(e.qp(), IBV_QPS_RESET), 0);
    EXPECT_EQ(state_of(e.qp()), IBV_QPS_RESET);
    e.links.clear();
    EXPECT_EQ(refusal(open_target(e, qpn)), EINVAL);
  });
}

TEST_F(Xrc, AReceivingQpRaisesEventsWhileItsHandlesComeAndGo) {
  near([](Endpoint& e) {
    constexpr int kRounds = 300;
    {
      const std::jthread opener([&](const std::stop_token& stop) {
        while (!stop.stop_requested()) own(open_target(e, e.qp()->qp_num), "ibv_open_qp");
      });
      Transition drain{{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
                       IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY};
      for (int i = 0; i < kRounds; ++i) {
        ASSERT_EQ(drain.apply(e.qp()), 0);
        ASSERT_EQ(set_state(e.qp(), IBV_QPS_RTS), 0);
      }
    }
    // The other handles' events have gone with them.
    for (int i = 0; i < kRounds; ++i) ASSERT_EQ(next_event(e.context).element.qp, e.qp());
  });
}

TEST_F(Xrc, ADomainExistsWhileAnybodyHasItOpen) {
  const int fd = fileno(file.get());
  EXPECT_EQ(near([](Endpoint& e) { return ibv_close_xrcd(e.xrcd); }), EBUSY);
  near.kill();
  EXPECT_EQ(refusal(open_domain(self.context, fd, O_CREAT | O_EXCL)), EEXIST);
  EXPECT_EQ(refusal(open_domain(self.context, fd, 0)), 0);
  far.finish();
  EXPECT_EQ(refusal(open_domain(self.context, fd, 0)), ENOENT);
  EXPECT_EQ(refusal(open_domain(self.context, fd, O_CREAT | O_EXCL)), 0);
}

}  // namespace
}  // namespace hv::test
