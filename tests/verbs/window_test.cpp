// Memory windows. The test's own process has them, and the peer uses them.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

const Options kWindowed{.mr_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND};

// The buffer's second page.
ibv_mw_bind_info second_page(const Endpoint& e, unsigned access = kRemoteAccess) {
  return {e.mr, address_of(e.buffer.data()) + kPage, kPage, access};
}

void post_bind(const Endpoint& e, ibv_mw* mw, const ibv_mw_bind_info& info, size_t qp = 0) {
  if (mw->type == IBV_MW_TYPE_1) {
    ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED, .bind_info = info};
    return require_zero(ibv_bind_mw(e.qp(qp), mw, &bind), "ibv_bind_mw");
  }
  ibv_send_wr wr = e.work_request({.op = IBV_WR_BIND_MW});
  wr.bind_mw = {mw, mw->rkey = ibv_inc_rkey(mw->rkey), info};
  ibv_send_wr* bad = nullptr;
  require_zero(ibv_post_send(e.qp(qp), &wr, &bad), "ibv_post_send");
}

ibv_wc_status bind_window(const Endpoint& e, ibv_mw* mw, const ibv_mw_bind_info& info,
                          size_t qp = 0) {
  post_bind(e, mw, info, qp);
  return e.next().status;
}

Owned<ibv_mw> bound_window(const Endpoint& e, ibv_mw_type type) {
  auto mw = own(ibv_alloc_mw(e.pd, type), "ibv_alloc_mw");
  EXPECT_EQ(bind_window(e, mw, second_page(e)), IBV_WC_SUCCESS);
  return mw;
}

Request write_through(uint32_t rkey, size_t qp = 0) {
  return {.op = kWrite, .remote_offset = kPage, .rkey = rkey, .qp = qp};
}

// An error ends a connection, so each try that may fail has a new one.
size_t new_connection(Peer& peer, Endpoint& self) {
  const size_t qp = self.add_qp();
  join(peer, self, peer.add_qp(), qp);
  return qp;
}

TEST(Window, OpensOnlyItsBytesToOnlyItsRights) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = bound_window(self, IBV_MW_TYPE_1);
  peer.fill(0, kPage, 1);
  Request request = write_through(mw->rkey);
  request.length = kPage;
  EXPECT_EQ(peer.execute(request), IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(kPage, kPage), 1));

  request.qp = new_connection(peer, self);
  EXPECT_EQ(peer.execute(request), IBV_WC_SUCCESS);
  ++request.remote_offset;
  EXPECT_EQ(peer.execute(request), IBV_WC_REM_ACCESS_ERR);

  const uint32_t old_key = mw->rkey;
  ASSERT_EQ(bind_window(self, mw, second_page(self, IBV_ACCESS_REMOTE_READ)), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_READ, .remote_offset = kPage, .rkey = mw->rkey}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(write_through(mw->rkey, new_connection(peer, self))),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(peer.execute(write_through(old_key)), IBV_WC_REM_ACCESS_ERR);
}

TEST(Window, KeepsItsRegionUntilItIsUnbound) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = bound_window(self, IBV_MW_TYPE_1);
  EXPECT_EQ(ibv_dereg_mr(self.mr), EBUSY);
  EXPECT_NE(ibv_rereg_mr(self.mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, nullptr, 0, 0), 0);
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_SUCCESS);
  ASSERT_EQ(bind_window(self, mw, {}), IBV_WC_SUCCESS);
  self.mr.reset();
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_REM_ACCESS_ERR);
}

TEST(Window, OfType2ServesOneQpAndMayBeZeroBased) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  ASSERT_EQ(bind_window(self, mw, second_page(self, kRemoteAccess | IBV_ACCESS_ZERO_BASED)),
            IBV_WC_SUCCESS);
  const size_t other = new_connection(peer, self);
  peer([=, rkey = mw->rkey](Endpoint& e) {
    e.aim_at({.rkey = rkey}), e.aim_at({.rkey = rkey}, other);
  });
  EXPECT_EQ(
      peer.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .remote_offset = 16, .compare_add = 3}),
      IBV_WC_SUCCESS);
  EXPECT_EQ(self.buffer.word(kPage + 16), 3U);
  EXPECT_EQ(peer.execute({.op = kWrite, .qp = other}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Window, EndsByLocalInvalidationOrDeallocation) {
  for (const bool deallocate : {false, true}) {
    auto [peer, self] = Pair(kWindowed);
    auto mw = bound_window(self, IBV_MW_TYPE_2);
    const Request write = write_through(mw->rkey);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(peer.execute(write), IBV_WC_SUCCESS);
    if (deallocate) {
      mw.reset();
    } else {
      self.post({.op = IBV_WR_LOCAL_INV, .length = 0, .invalidate = mw->rkey});
      EXPECT_EQ(self.next().opcode, IBV_WC_LOCAL_INV);
    }
    EXPECT_EQ(peer.execute(write), IBV_WC_REM_ACCESS_ERR);
  }
}

TEST(Window, EndsByASendWithInvalidation) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  for (const uint32_t length : {8U, 3 * kPage}) {
    ASSERT_EQ(bind_window(self, mw, second_page(self)), IBV_WC_SUCCESS);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_SUCCESS);
    self.receive({.length = length, .offset = 4 * kPage});
    peer.fill(0, length, length);
    EXPECT_EQ(peer.execute({.op = IBV_WR_SEND_WITH_INV, .length = length, .invalidate = mw->rkey}),
              IBV_WC_SUCCESS);
    const ibv_wc received = self.next();
    EXPECT_EQ(received.wc_flags, IBV_WC_WITH_INV);
    EXPECT_EQ(received.invalidated_rkey, mw->rkey);
    EXPECT_TRUE(holds(self.buffer.part(4 * kPage, length), length));
  }
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_REM_ACCESS_ERR);
}

TEST(Window, IsBoundAndInvalidatedByTheBuilderOnUcToo) {
  Options options = kWindowed;
  options.type = IBV_QPT_UC;
  options.send_ops = IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
  auto [peer, self] = Pair(options);
  const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  const ibv_mw_bind_info info = second_page(self);
  const uint32_t rkey = ibv_inc_rkey(mw->rkey);
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  ibv_wr_start(qp);
  qp->wr_flags = 0;
  ibv_wr_bind_mw(qp, mw, ibv_inc_rkey(rkey), &info);
  ibv_wr_local_inv(qp, ibv_inc_rkey(rkey));
  qp->wr_flags = IBV_SEND_SIGNALED;
  ibv_wr_bind_mw(qp, mw, rkey, &info);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_EQ(self.next().opcode, IBV_WC_BIND_MW);

  self.receive({});
  peer.fill(0, 8, 1);
  peer.post({.op = IBV_WR_RDMA_WRITE_WITH_IMM, .remote_offset = kPage, .rkey = rkey});
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(holds(self.buffer.part(kPage, 8), 1));
}

TEST(Window, APeerInvalidatesNoOtherKey) {
  auto [peer, self] = Pair(kWindowed);
  const auto first = bound_window(self, IBV_MW_TYPE_1);
  const auto second = bound_window(self, IBV_MW_TYPE_2);
  for (const uint32_t rkey : {self.mr->rkey, first->rkey, second->rkey}) {
    const size_t qp = new_connection(peer, self);
    self.receive({.qp = qp});
    EXPECT_EQ(peer.execute({.op = IBV_WR_SEND_WITH_INV, .invalidate = rkey, .qp = qp}),
              IBV_WC_REM_ACCESS_ERR);
    EXPECT_EQ(self.next(), failed(0, IBV_WC_LOC_ACCESS_ERR));
  }
  EXPECT_EQ(peer.execute(write_through(first->rkey)), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(write_through(second->rkey)), IBV_WC_SUCCESS);
}

TEST(Window, IsInvalidatedLocallyOnlyByTheQpThatBoundIt) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = bound_window(self, IBV_MW_TYPE_2);
  Request invalidation{.op = IBV_WR_LOCAL_INV, .length = 0, .invalidate = mw->rkey};
  invalidation.qp = new_connection(peer, self);
  EXPECT_EQ(self.execute(invalidation), IBV_WC_MW_BIND_ERR);
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_SUCCESS);
  invalidation.qp = 0;
  EXPECT_EQ(self.execute(invalidation), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_REM_ACCESS_ERR);
}

TEST(Window, ABindGoesByTheRkeyAndNotByTheHandle) {
  auto [peer, self] = Pair(kWindowed);
  for (const auto type : {IBV_MW_TYPE_1, IBV_MW_TYPE_2}) {
    const auto mw = own(ibv_alloc_mw(self.pd, type));
    const auto other = own(ibv_alloc_mw(self.pd, type));
    std::swap(mw->handle, other->handle);
    EXPECT_EQ(bind_window(self, mw, second_page(self)), IBV_WC_SUCCESS);
    std::swap(mw->handle, other->handle);
    EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_SUCCESS);
    other->rkey = self.mr->rkey;
    EXPECT_EQ(bind_window(self, other, second_page(self), new_connection(peer, self)),
              IBV_WC_MW_BIND_ERR);
  }
}

TEST(Window, ABadBindFailsItsQp) {
  auto [peer, self] = Pair(kWindowed);
  const auto bound = bound_window(self, IBV_MW_TYPE_2);
  const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  const auto unbindable = register_memory(self.pd, self.buffer.all());
  const auto read_only = register_memory(self.pd, self.buffer.all(), IBV_ACCESS_MW_BIND);
  const ibv_mw_bind_info good = second_page(self);
  const std::vector<std::pair<ibv_mw*, ibv_mw_bind_info>> cases{
      {bound, good},
      {mw, {unbindable, good.addr, kPage, kRemoteAccess}},
      {mw, {read_only, good.addr, kPage, kRemoteAccess}},
      {mw, {self.mr, good.addr, self.buffer.size(), kRemoteAccess}},
      {mw, {self.mr, good.addr, 0, kRemoteAccess}}};
  for (const auto& [window, info] : cases) {
    const size_t qp = new_connection(peer, self);
    EXPECT_EQ(bind_window(self, window, info, qp), IBV_WC_MW_BIND_ERR);
    EXPECT_EQ(state_of(self.qp(qp)), IBV_QPS_ERR);
  }
  EXPECT_EQ(self.execute({.op = IBV_WR_LOCAL_INV, .length = 0, .invalidate = self.mr->rkey}),
            IBV_WC_MW_BIND_ERR);
}

TEST(Window, ABindWaitsItsTurnAndPrecedesTheSendOfItsKey) {
  auto [peer, self] = Pair(kWindowed);
  const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  auto gone = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_2));
  self.post({.id = 1});
  post_bind(self, mw, second_page(self));
  self.post({.id = 2});
  self.post({.id = 3});
  post_bind(self, gone, second_page(self));
  gone.reset();
  EXPECT_TRUE(stays_empty(self.cq));

  peer.receive({.id = 1});
  peer.receive({.id = 2});
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_EQ(peer.next(), done(2));
  EXPECT_EQ(peer.execute(write_through(mw->rkey)), IBV_WC_SUCCESS);
  peer.receive({});
  for (const uint64_t id : {1, 0, 2, 3}) EXPECT_EQ(self.next(), done(id));
  EXPECT_EQ(self.next(), failed(0, IBV_WC_MW_BIND_ERR));
}

TEST(Window, NothingIsWrittenOnceItsInvalidationHasCompleted) {
  for (int round = 0; round < 5; ++round) {
    auto [peer, self] = Pair(kWindowed);
    const auto mw = own(ibv_alloc_mw(self.pd, IBV_MW_TYPE_1));
    const size_t control = new_connection(peer, self);
    ASSERT_EQ(bind_window(self, mw, second_page(self), control), IBV_WC_SUCCESS);
    peer.fill(0, kPage, 1);
    Request write = write_through(mw->rkey);
    write.length = kPage;
    ASSERT_EQ(peer.execute(write), IBV_WC_SUCCESS);
    peer.launch([=](Endpoint& e) {
      return eventually([&] { return e.execute(write) != IBV_WC_SUCCESS; });
    });
    stays_empty(self.cq);
    ASSERT_EQ(bind_window(self, mw, {}, control), IBV_WC_SUCCESS);
    fill(self.buffer.part(kPage, kPage), 2);
    EXPECT_TRUE(peer.result<bool>());
    EXPECT_TRUE(holds(self.buffer.part(kPage, kPage), 2));
  }
}

}  // namespace
}  // namespace hv::test
