// The completion ring has no spare entry, overwrites none, and forgets a QP that goes away.
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <random>

#include "support/peer.hpp"

namespace hv::test {
namespace {

// Leaves one completion in the CQ, which an event then proves without polling.
void complete_one(Endpoint& self, const Request& request) {
  ASSERT_EQ(ibv_req_notify_cq(self.cq, 0), 0);
  self.post(request);
  ASSERT_TRUE(readable(self.channel->fd, kDeadline));
  ibv_cq* cq = nullptr;
  void* context = nullptr;
  ASSERT_EQ(ibv_get_cq_event(self.channel, &cq, &context), 0);
  ibv_ack_cq_events(cq, 1);
}

void complete_write(Endpoint& self, uint64_t id, size_t qp = 0) {
  complete_one(self, {.op = IBV_WR_RDMA_WRITE, .id = id, .qp = qp});
}

void complete_receive(Peer& peer, Endpoint& self, uint64_t id, size_t qp = 0) {
  self.receive({.id = id, .qp = qp});
  ASSERT_EQ(peer.execute({.qp = qp}), IBV_WC_SUCCESS);
}

void expect_overrun(Endpoint& self) {
  const ibv_async_event overrun = next_event(self.context);
  EXPECT_EQ(overrun.event_type, IBV_EVENT_CQ_ERR);
  EXPECT_EQ(overrun.element.cq, self.cq.get());
  const ibv_async_event fatal = next_event(self.context);
  EXPECT_EQ(fatal.event_type, IBV_EVENT_QP_FATAL);
  EXPECT_EQ(fatal.element.qp, self.qp());
  EXPECT_EQ(state_of(self.qp()), IBV_QPS_ERR);
}

TEST(CompletionRing, TheSizeIsTheNextPowerOfTwo) {
  const auto context = open_device();
  for (const auto [asked, given] : {std::array{1, 1}, {2, 2}, {3, 4}, {256, 256}, {257, 512}}) {
    EXPECT_EQ(own(ibv_create_cq(context, asked, nullptr, nullptr, 0))->cqe, given);
  }
}

TEST(CompletionRing, HoldsExactlyItsSizeLapAfterLap) {
  auto [peer, self] = Pair({.send_depth = 256, .recv_depth = 256, .cq_size = 256});
  for (int lap = 0; lap < 3; ++lap) {
    for (uint64_t id = 0; id < 256; ++id) complete_write(self, id);
    for (uint64_t id = 0; id < 256; ++id) ASSERT_EQ(self.next(), done(id));
    for (uint64_t id = 0; id < 256; ++id) complete_receive(peer, self, id);
    for (uint64_t id = 0; id < 256; ++id) ASSERT_EQ(self.next(), done(id));
    ASSERT_TRUE(stays_empty(self.cq));
  }
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
}

TEST(CompletionRing, ARingOfOneEntryWorks) {
  auto [peer, self] = Pair({.cq_size = 1});
  for (uint64_t id = 0; id < 10; ++id) {
    id % 3 == 0 ? complete_write(self, id) : complete_receive(peer, self, id);
    ASSERT_EQ(self.next(), done(id));
  }
}

TEST(CompletionRing, StaysInOrderAndExactlyFullWhileManyQpsArePurgedFromIt) {
  constexpr size_t kQps = 100;
  Endpoint self({.recv_depth = 512, .cq_size = 512});
  while (self.links.size() < kQps) self.add_qp();
  // A receive that is posted in the error state completes at once.
  const auto fail_anew = [&](size_t qp) {
    require_zero(set_state(self.qp(qp), IBV_QPS_RESET), "entering RESET");
    self.connect(self.card(qp), qp, IBV_QPS_INIT);
    require_zero(set_state(self.qp(qp), IBV_QPS_ERR), "entering ERR");
  };
  for (size_t qp = 0; qp < kQps; ++qp) fail_anew(qp);

  std::mt19937 random(1);
  std::deque<Receive> expected;
  const auto poll = [&](size_t most) {
    std::vector<ibv_wc> wcs(std::min(most, expected.size()));
    ASSERT_EQ(ibv_poll_cq(self.cq, static_cast<int>(wcs.size()), wcs.data()), wcs.size());
    for (const ibv_wc& wc : wcs) {
      ASSERT_EQ(wc, flushed(expected.front().id));
      expected.pop_front();
    }
  };
  for (uint64_t round = 0, id = 0; round < 1000 && !HasFailure(); ++round) {
    while (expected.size() < static_cast<size_t>(self.cq->cqe))
      self.receive(expected.emplace_back(Receive{.id = id++, .qp = random() % kQps}));
    for (auto left = random() % 4; left > 0; --left) {
      const size_t qp = random() % kQps;
      fail_anew(qp);
      std::erase_if(expected, [&](const Receive& receive) { return receive.qp == qp; });
    }
    if (round % 100 == 50) require_zero(ibv_resize_cq(self.cq, 512), "ibv_resize_cq");
    poll(round % 100 == 99 ? 512 : random() % 4);
  }
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
}

TEST(CompletionRing, OneSendTooManyIsAnOverrun) {
  auto [peer, self] = Pair({.cq_size = 4});
  for (uint64_t id = 0; id < 5; ++id) self.post({.op = IBV_WR_RDMA_WRITE, .id = id});
  expect_overrun(self);
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(self.next(), done(id));
}

TEST(CompletionRing, OneReceiveTooManyIsAnOverrun) {
  auto [peer, self] = Pair({.cq_size = 4});
  for (uint64_t id = 0; id < 4; ++id) complete_receive(peer, self, id);
  self.receive({.id = 4});
  EXPECT_EQ(peer.execute({}), IBV_WC_REM_OP_ERR);
  expect_overrun(self);
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(self.next(), done(id));
}

TEST(CompletionRing, TheSizeBoundsSendsAndReceivesTogether) {
  auto [peer, self] = Pair({.cq_size = 4});
  for (uint64_t id = 0; id < 2; ++id) complete_write(self, id);
  for (uint64_t id = 2; id < 4; ++id) complete_receive(peer, self, id);
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 4});
  expect_overrun(self);
}

TEST(CompletionRing, UnpolledSendsCountAgainstAnArrivingMessage) {
  auto [peer, self] = Pair({.cq_size = 4});
  for (uint64_t id = 0; id < 4; ++id) complete_write(self, id);
  self.receive({.id = 4});
  peer.post({});
  expect_overrun(self);
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(self.next(), done(id));
}

TEST(CompletionRing, OnePollTakesAtMostWhatWasAsked) {
  auto [peer, self] = Pair();
  for (uint64_t id = 0; id < 5; ++id) complete_write(self, id);
  std::array<ibv_wc, 8> entries{};
  EXPECT_EQ(ibv_poll_cq(self.cq, 0, entries.data()), 0);
  EXPECT_EQ(ibv_poll_cq(self.cq, 3, entries.data()), 3);
  EXPECT_EQ(entries[2], done(2));
  EXPECT_EQ(entries[3].qp_num, 0U);
  EXPECT_EQ(ibv_poll_cq(self.cq, 8, entries.data()), 2);
  EXPECT_EQ(entries[1], done(4));
}

TEST(CompletionRing, ASendCompletesBeforeTheReplyThatItCaused) {
  constexpr uint64_t kRounds = 500;
  auto [peer, self] = Pair();
  peer.receive({});
  peer.launch([](Endpoint& e) {
    for (uint64_t round = 0; round < kRounds; ++round) {
      ASSERT_EQ(e.next().opcode, IBV_WC_RECV);
      e.receive({});
      ASSERT_EQ(e.execute({.offset = kPage}), IBV_WC_SUCCESS);
    }
  });
  for (uint64_t round = 0; round < kRounds; ++round) {
    self.receive({.id = 2});
    self.post({.id = 1, .offset = kPage});
    ASSERT_EQ(self.next(), done(1));
    ASSERT_EQ(self.next(), done(2));
  }
  peer.result();
}

TEST(CompletionRing, NeitherSendsNorReceivesStarveTheOther) {
  auto [peer, self] = Pair();
  for (const bool flood_with_sends : {true, false}) {
    // One entry of the scarce kind, behind a backlog of the other that is topped up at each poll.
    const auto add = [&, &p = peer, &s = self](bool send, uint64_t id) {
      send ? complete_write(s, id) : complete_receive(p, s, id);
    };
    for (int i = 0; i < 4; ++i) add(flood_with_sends, 0);
    add(!flood_with_sends, 1);
    int polls = 0;
    for (; polls < 100 && self.next().wr_id == 0; ++polls) add(flood_with_sends, 0);
    EXPECT_LT(polls, 100);
    for (int i = 0; i < 4; ++i) EXPECT_EQ(self.next(), done(0));
  }
}

// QP 0 and QP 1 alternate in a full ring that has wrapped; then QP 0 goes.
void expect_entries_removed(bool sends, void (*remove)(Endpoint&)) {
  auto [peer, self] = Pair({.cq_size = 8});
  join(peer, self, peer.add_qp(), self.add_qp());
  const auto add = [&, &p = peer, &s = self](uint64_t id, size_t qp) {
    sends ? complete_write(s, id, qp) : complete_receive(p, s, id, qp);
  };
  for (uint64_t id = 0; id < 5; ++id) {
    add(id, 1);
    ASSERT_EQ(self.next(), done(id));
  }
  for (uint64_t id = 0; id < 8; ++id) add(id, id % 2);
  remove(self);
  // The room that they took is free at once.
  for (uint64_t id = 9; id < 16; id += 2) add(id, 1);
  for (uint64_t id = 1; id < 16; id += 2) EXPECT_EQ(self.next(), done(id));
  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_FALSE(readable(self.context->async_fd, kGlance));
}

void destroy_first(Endpoint& self) { self.links[0].qp.reset(); }
void reset_first(Endpoint& self) { EXPECT_EQ(set_state(self.qp(), IBV_QPS_RESET), 0); }

TEST(CompletionRing, DestroyRemovesAQpsSends) { expect_entries_removed(true, destroy_first); }
TEST(CompletionRing, DestroyRemovesAQpsReceives) { expect_entries_removed(false, destroy_first); }
TEST(CompletionRing, ResetRemovesAQpsSends) { expect_entries_removed(true, reset_first); }
TEST(CompletionRing, ResetRemovesAQpsReceives) { expect_entries_removed(false, reset_first); }

void expect_srq_entries_returned(void (*remove)(Endpoint&)) {
  auto [peer, self] = Pair({}, {.srq_depth = 4});
  join(peer, self, peer.add_qp(), self.add_qp());
  for (uint64_t id = 0; id < 4; ++id) complete_receive(peer, self, id, id == 2 ? 1 : 0);
  ASSERT_EQ(self.try_receive({}), ENOMEM);
  remove(self);
  for (uint64_t id = 4; id < 7; ++id) complete_receive(peer, self, id, 1);
  EXPECT_EQ(self.try_receive({}), ENOMEM);
  for (const uint64_t id : {2, 4, 5, 6}) EXPECT_EQ(self.next(), done(id));
}

TEST(CompletionRing, DestroyReturnsSrqEntries) { expect_srq_entries_returned(destroy_first); }
TEST(CompletionRing, ResetReturnsSrqEntries) { expect_srq_entries_returned(reset_first); }

TEST(CompletionRing, ResizingKeepsEntriesAndConnections) {
  auto [peer, self] = Pair({.cq_size = 4});
  for (uint64_t id = 0; id < 3; ++id) complete_receive(peer, self, id);
  EXPECT_EQ(ibv_resize_cq(self.cq, 2), EINVAL);
  EXPECT_EQ(ibv_resize_cq(self.cq, limits_of(self.context).max_cqe + 1), EINVAL);
  ASSERT_EQ(ibv_resize_cq(self.cq, 9), 0);
  EXPECT_EQ(self.cq->cqe, 16);
  for (uint64_t id = 3; id < 16; ++id) complete_receive(peer, self, id);
  for (uint64_t id = 0; id < 16; ++id) ASSERT_EQ(self.next(), done(id));

  for (uint64_t id = 0; id < 2; ++id) complete_write(self, id);
  ASSERT_EQ(ibv_resize_cq(self.cq, 2), 0);
  EXPECT_GE(self.cq->cqe, 2);
  for (uint64_t id = 0; id < 2; ++id) EXPECT_EQ(self.next(), done(id));
}

}  // namespace
}  // namespace hv::test
