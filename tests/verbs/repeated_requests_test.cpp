// A request like the one before takes the fast path. Each rule must hold for it all the same.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

struct Repeated : testing::Test, Pair {
  void repeat(const Request& request, const Receive& receive = {}) {
    for (int i = 0; i < 3; ++i) {
      if (request.op != kWrite) peer.receive(receive);
      ASSERT_EQ(self.execute(request), IBV_WC_SUCCESS);
      if (request.op != kWrite) {
        ASSERT_EQ(peer.next(), done(0));
      }
    }
  }
};

TEST_F(Repeated, WriteStopsAtTheRegionsEnd) {
  self.aim_at(peer.expose(kPage, 2 * kPage));
  repeat({.op = kWrite, .remote_offset = 2 * kPage - 8});
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({.op = kWrite, .remote_offset = 2 * kPage - 7}), IBV_WC_REM_ACCESS_ERR);
  EXPECT_TRUE(peer.untouched());
}

TEST_F(Repeated, WriteStopsAtItsSourcesEnd) {
  repeat({.op = kWrite});
  EXPECT_EQ(self.execute({.op = kWrite, .offset = self.buffer.size() - 7}), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Repeated, WriteNoticesADeregisteredTarget) {
  repeat({.op = kWrite});
  peer([](Endpoint& e) { e.mr.reset(); });
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Repeated, WriteNoticesADeregisteredSource) {
  auto source = register_memory(self.pd, self.buffer.all());
  const Request request{.op = kWrite, .lkey = source->lkey};
  repeat(request);
  source.reset();
  EXPECT_EQ(self.execute(request), IBV_WC_LOC_PROT_ERR);
}

TEST_F(Repeated, WriteNoticesThatTheQpWithdrewAccess) {
  repeat({.op = kWrite});
  peer([](Endpoint& e) {
    Transition withdraw{{.qp_access_flags = 0}, IBV_QP_ACCESS_FLAGS};
    EXPECT_EQ(withdraw.apply(e.qp()), 0);
  });
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_REM_INV_REQ_ERR);
}

TEST_F(Repeated, WriteChecksEachNewKey) {
  repeat({.op = kWrite});
  self.aim_at(peer.expose(0, kPage, IBV_ACCESS_REMOTE_READ));
  EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Repeated, SendNoticesAShortReceive) {
  repeat({});
  peer.receive({.id = 1, .length = 7});
  EXPECT_EQ(self.execute({}), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_LOC_LEN_ERR));
}

TEST_F(Repeated, SendNoticesADeregisteredReceive) {
  repeat({});
  peer.receive({.id = 1});
  peer([](Endpoint& e) { e.mr.reset(); });
  EXPECT_EQ(self.execute({}), IBV_WC_REM_OP_ERR);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_LOC_PROT_ERR));
}

TEST_F(Repeated, SendFollowsAResizedCq) {
  repeat({});
  ASSERT_EQ(peer([](Endpoint& e) { return ibv_resize_cq(e.cq, 1024); }), 0);
  repeat({});
}

// One post of writes, of which only the last is signaled. Write i takes word i to word i.
struct WriteList : Repeated {
  static constexpr size_t kWrites = 12;

  WriteList() {
    repeat({.op = kWrite, .remote_offset = kPage});
    for (size_t i = 0; i < kWrites; ++i) {
      self.buffer.word(8 * i) = i + 1;
      sges[i] = self.sge(8 * i, 8);
      wrs[i] = self.work_request({.op = kWrite, .id = i, .remote_offset = 8 * i, .flags = 0});
      wrs[i].sg_list = &sges[i];
      wrs[i].num_sge = 1;
      if (i > 0) wrs[i - 1].next = &wrs[i];
    }
    wrs.back().send_flags = IBV_SEND_SIGNALED;
  }

  int post() { return ibv_post_send(self.qp(), wrs.data(), &bad); }

  void expect_written(size_t writes) {
    for (size_t i = 0; i < kWrites; ++i) EXPECT_EQ(peer.word(8 * i), i < writes ? i + 1 : 0) << i;
  }

  void expect_failure(size_t at, ibv_wc_status status) {
    ASSERT_EQ(post(), 0);
    EXPECT_EQ(self.next(), failed(at, status));
    for (size_t i = at + 1; i < kWrites; ++i)
      EXPECT_EQ(self.next(), failed(i, IBV_WC_WR_FLUSH_ERR));
    expect_written(at);
  }

  std::array<ibv_sge, kWrites> sges{};
  std::array<ibv_send_wr, kWrites> wrs{};
  ibv_send_wr* bad = nullptr;
};

TEST_F(WriteList, ArrivesWholeAndKeepsThePsnsInStep) {
  for (int round = 0; round < 3; ++round) {
    ASSERT_EQ(post(), 0);
    EXPECT_EQ(self.next(), done(kWrites - 1));
  }
  expect_written(kWrites);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ}), IBV_WC_SUCCESS);
}

TEST_F(WriteList, MayMixKeysSignalsAndInlineData) {
  wrs[3].wr.rdma.rkey = peer.expose(0, kPage).rkey;
  wrs[6].send_flags = IBV_SEND_SIGNALED;
  wrs[8].send_flags = IBV_SEND_INLINE;
  sges[8].lkey = 0;
  ASSERT_EQ(post(), 0);
  EXPECT_EQ(self.next(), done(6));
  EXPECT_EQ(self.next(), done(kWrites - 1));
  expect_written(kWrites);
}

TEST_F(WriteList, StopsAtAKeyWithoutAccess) {
  wrs[5].wr.rdma.rkey = peer.expose(0, kPage, IBV_ACCESS_REMOTE_READ).rkey;
  expect_failure(5, IBV_WC_REM_ACCESS_ERR);
}

TEST_F(WriteList, StopsAtTheRegionsEnd) {
  wrs[5].wr.rdma.remote_addr = wrs[0].wr.rdma.remote_addr + self.buffer.size() - 7;
  expect_failure(5, IBV_WC_REM_ACCESS_ERR);
}

TEST_F(WriteList, StopsAtABadSource) {
  sges[5].lkey ^= 1;
  expect_failure(5, IBV_WC_LOC_PROT_ERR);
}

TEST_F(WriteList, NoticesADeregisteredTarget) {
  peer([](Endpoint& e) { e.mr.reset(); });
  expect_failure(0, IBV_WC_REM_ACCESS_ERR);
}

TEST_F(WriteList, StopsWhereTheQueueIsFull) {
  ASSERT_EQ(post(), 0);
  EXPECT_EQ(post(), ENOMEM);
  EXPECT_EQ(bad, &wrs[self.options.send_depth - kWrites]);
}

// One post of sends, of which only the last is signaled. Send i has word i, which holds i + 1.
struct SendList : Pair {
  static constexpr size_t kSends = 12;

  explicit SendList(const Options& options = {}) : Pair(options) {
    for (int i = 0; i < 2; ++i) {
      peer.receive({.offset = kPage});
      EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
      EXPECT_EQ(peer.next(), done(0));
    }
    for (size_t i = 0; i < kSends; ++i) {
      self.buffer.word(8 * i) = i + 1;
      sges[i] = self.sge(8 * i, 8);
      wrs[i] = self.work_request({.id = i, .flags = 0});
      wrs[i].sg_list = &sges[i];
      wrs[i].num_sge = 1;
      if (i > 0) wrs[i - 1].next = &wrs[i];
    }
    wrs.back().send_flags = IBV_SEND_SIGNALED;
  }

  void post() {
    ibv_send_wr* bad = nullptr;
    EXPECT_EQ(ibv_post_send(self.qp(), wrs.data(), &bad), 0);
  }

  void receive(size_t from, size_t to) {
    for (size_t i = from; i < to; ++i) peer.receive({.id = i, .length = 8, .offset = 8 * i});
  }

  void expect_received(size_t sends) {
    for (size_t i = 0; i < sends; ++i) {
      EXPECT_EQ(peer.next(), done(i));
      EXPECT_EQ(peer.word(8 * i), i + 1);
    }
  }

  void expect_failure(size_t at, ibv_wc_status status) {
    EXPECT_EQ(self.next(), failed(at, status));
    for (size_t i = at + 1; i < kSends; ++i) EXPECT_EQ(self.next(), failed(i, IBV_WC_WR_FLUSH_ERR));
  }

  std::array<ibv_sge, kSends> sges{};
  std::array<ibv_send_wr, kSends> wrs{};
};

TEST(SendList, ArrivesWholeAndKeepsThePsnsInStep) {
  for (const unsigned access : {kFullAccess, unsigned{IBV_ACCESS_LOCAL_WRITE}}) {
    SendList list({.mr_access = access});
    for (int round = 0; round < 3; ++round) {
      list.receive(0, list.kSends);
      list.post();
      EXPECT_EQ(list.self.next(), done(list.kSends - 1));
      list.expect_received(list.kSends);
    }
  }
}

TEST(SendList, WaitsWhereTheReceivesEnd) {
  SendList list;
  list.receive(0, 5);
  list.post();
  list.receive(5, list.kSends);
  EXPECT_EQ(list.self.next(), done(list.kSends - 1));
  list.expect_received(list.kSends);
}

TEST(SendList, StopsAtAShortReceive) {
  SendList list;
  list.receive(0, 5);
  list.peer.receive({.id = 5, .length = 7});
  list.post();
  list.expect_failure(5, IBV_WC_REM_INV_REQ_ERR);
  list.expect_received(5);
  EXPECT_EQ(list.peer.next(), failed(5, IBV_WC_LOC_LEN_ERR));
}

TEST(SendList, StopsWhereTheReceiversCqOverruns) {
  SendList list({.cq_size = 8});
  list.receive(0, 9);
  list.post();
  list.expect_failure(8, IBV_WC_REM_OP_ERR);
  list.expect_received(8);
}

TEST(RepeatedSend, OfChangingLengthsArrivesWhole) {
  auto [peer, self] = Pair({.mr_access = IBV_ACCESS_LOCAL_WRITE});
  uint32_t seed = 0;
  for (const uint32_t length : {8, 8, 32, 1, 33, 8, 8, 4000, 4000, 8}) {
    fill(self.buffer.part(0, length), ++seed);
    peer.receive({.offset = 5});
    ASSERT_EQ(self.execute({.length = length}), IBV_WC_SUCCESS);
    EXPECT_EQ(peer.next().byte_len, length);
    EXPECT_TRUE(peer.holds(5, length, seed));
  }
}

}  // namespace
}  // namespace hv::test
