// The ibv_wr_* and ibv_cq_ex interfaces.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr uint64_t kSendOps = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
constexpr uint64_t kRcOps = kSendOps | IBV_QP_EX_WITH_RDMA_WRITE |
                            IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
                            IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;

// Sets the fields that the next builder reads.
ibv_qp_ex* signaled(const Endpoint& self, uint64_t id) {
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  qp->wr_id = id;
  qp->wr_flags = IBV_SEND_SIGNALED;
  return qp;
}

void set_sge(const Endpoint& self, uint64_t offset, uint32_t length = 8) {
  ibv_wr_set_sge(ibv_qp_to_qp_ex(self.qp()), self.mr->lkey, self.sge(offset, 0).addr, length);
}

void add_write(const Endpoint& self, uint64_t id) {
  ibv_wr_rdma_write(signaled(self, id), self.links[0].remote.rkey, self.links[0].remote.address);
  set_sge(self, 0);
}

TEST(WorkRequests, OneBatchCarriesEveryOperation) {
  auto [peer, self] = Pair({.send_ops = kRcOps});
  const Card remote = peer.card();
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  ASSERT_NE(qp, nullptr);
  self.buffer.word(0) = 10;
  for (uint64_t id = 0; id < 3; ++id) peer.receive({.id = id, .length = 8, .offset = 64 + 8 * id});

  ibv_wr_start(qp);
  add_write(self, 0);
  ibv_wr_atomic_fetch_add(signaled(self, 1), remote.rkey, remote.address, 5);
  set_sge(self, 8);
  ibv_wr_atomic_cmp_swp(signaled(self, 2), remote.rkey, remote.address, 15, 99);
  set_sge(self, 16);
  ibv_wr_rdma_read(signaled(self, 3), remote.rkey, remote.address);
  set_sge(self, 24);
  ibv_wr_send(signaled(self, 4));
  set_sge(self, 0);
  ibv_wr_send_imm(signaled(self, 5), htonl(55));
  set_sge(self, 0);
  ibv_wr_rdma_write_imm(signaled(self, 6), remote.rkey, remote.address + 8, htonl(66));
  set_sge(self, 0);
  ASSERT_EQ(ibv_wr_complete(qp), 0);

  for (uint64_t id = 0; id < 7; ++id) EXPECT_EQ(self.next(), done(id));
  EXPECT_EQ(self.buffer.word(8), 10U);
  EXPECT_EQ(self.buffer.word(16), 15U);
  EXPECT_EQ(self.buffer.word(24), 99U);
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_EQ(ntohl(peer.next().imm_data), 55U);
  EXPECT_EQ(ntohl(peer.next().imm_data), 66U);
  for (const size_t offset : {8, 64, 72}) EXPECT_EQ(peer.word(offset), 10U);
}

TEST(WorkRequests, DataComesFromListsAndInlineBuffersAreCopiedAtOnce) {
  auto [peer, self] = Pair({.send_ops = kSendOps});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  for (uint64_t id = 1; id <= 3; ++id) peer.receive({.length = 64, .offset = 64 * id});
  std::array<uint8_t, 40> bytes{};

  ibv_wr_start(qp);
  fill(self.buffer.part(0, 40), 1);
  const std::array sges{self.sge(0, 3), self.sge(3, 37)};
  ibv_wr_send(signaled(self, 1));
  ibv_wr_set_sge_list(qp, sges.size(), sges.data());
  fill(bytes, 2);
  ibv_wr_send(signaled(self, 2));
  ibv_wr_set_inline_data(qp, bytes.data(), bytes.size());
  fill(bytes, 3);
  const std::array<ibv_data_buf, 2> parts{{{bytes.data(), 11}, {bytes.data() + 11, 29}}};
  ibv_wr_send(signaled(self, 3));
  ibv_wr_set_inline_data_list(qp, parts.size(), parts.data());
  fill(bytes, 4);
  ASSERT_EQ(ibv_wr_complete(qp), 0);

  for (uint32_t id = 1; id <= 3; ++id) {
    EXPECT_EQ(self.next(), done(id));
    EXPECT_EQ(peer.next().byte_len, 40U);
    EXPECT_TRUE(peer.holds(64 * id, 40, id));
  }
}

TEST(WorkRequests, AnAbortedOrRefusedBatchPostsNothing) {
  auto [peer, self] = Pair({.send_depth = 2, .send_ops = kRcOps});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  fill(self.buffer.all(), 1);

  ibv_wr_start(qp);
  add_write(self, 1);
  ibv_wr_abort(qp);

  ibv_wr_start(qp);
  for (int i = 0; i < 3; ++i) add_write(self, 2);
  EXPECT_EQ(ibv_wr_complete(qp), ENOMEM);

  ibv_wr_start(qp);
  add_write(self, 3);
  ibv_wr_send(signaled(self, 3));
  ibv_wr_set_inline_data(qp, self.buffer.data(), 2000);
  EXPECT_EQ(ibv_wr_complete(qp), ENOMEM);

  EXPECT_TRUE(stays_empty(self.cq));
  EXPECT_TRUE(peer.untouched());

  // Both slots are still free, for either interface.
  ibv_wr_start(qp);
  add_write(self, 4);
  EXPECT_EQ(ibv_wr_complete(qp), 0);
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 5});
  EXPECT_EQ(self.next(), done(4));
  EXPECT_EQ(self.next(), done(5));
}

TEST(WorkRequests, ABatchNeedsRts) {
  const Endpoint self({.send_ops = kRcOps});
  ibv_wr_start(ibv_qp_to_qp_ex(self.qp()));
  add_write(self, 1);
  EXPECT_EQ(ibv_wr_complete(ibv_qp_to_qp_ex(self.qp())), EINVAL);
}

TEST(WorkRequests, ADatagramTakesItsAddressFromASetter) {
  auto [peer, self] = Pair({.type = IBV_QPT_UD, .send_ops = kSendOps});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(self.qp());
  fill(self.buffer.part(0, 100), 1);
  peer.receive({});
  ibv_wr_start(qp);
  ibv_wr_send(signaled(self, 1));
  ibv_wr_set_ud_addr(qp, self.links[0].ah, peer.card().qpn, kQkey);
  set_sge(self, 0, 100);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  EXPECT_EQ(self.next(), done(1));
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_TRUE(peer.holds(kGrhBytes, 100, 1));
}

TEST(WorkRequests, AreOfferedOnlyWhenAskedForAndPossible) {
  Endpoint self({.type = IBV_QPT_UD});
  EXPECT_EQ(ibv_qp_to_qp_ex(self.qp()), nullptr);
  for (const uint64_t ops :
       {uint64_t{IBV_QP_EX_WITH_TSO}, uint64_t{IBV_QP_EX_WITH_RDMA_READ}, uint64_t{1} << 40}) {
    self.options.send_ops = ops;
    EXPECT_THROW(self.add_qp(), std::system_error) << ops;
  }
}

// Gives the endpoint an extended CQ, and a new first QP on it.
ibv_cq_ex* extend_cq(Endpoint& self) {
  ibv_cq_init_attr_ex initial{.cqe = 16, .wc_flags = IBV_WC_STANDARD_FLAGS};
  ibv_cq_ex* cq = ibv_create_cq_ex(self.context, &initial);
  self.links.clear();
  self.cq = own(ibv_cq_ex_to_cq(cq), "ibv_create_cq_ex");
  self.add_qp();
  return cq;
}

bool start_poll(ibv_cq_ex* cq) {
  ibv_poll_cq_attr attributes{};
  return eventually([&] { return ibv_start_poll(cq, &attributes) == 0; });
}

TEST(ExtendedCq, ReadsEachFieldOfADatagram) {
  Peer peer({.type = IBV_QPT_UD});
  Endpoint self({.type = IBV_QPT_UD, .mr_access = IBV_ACCESS_LOCAL_WRITE});
  ibv_cq_ex* cq = extend_cq(self);
  join(peer, self);
  self.receive({.id = 7});
  peer.fill(0, 8, 1);
  peer.post({.op = IBV_WR_SEND_WITH_IMM, .immediate = 3});
  ASSERT_TRUE(start_poll(cq));
  EXPECT_EQ(cq->wr_id, 7U);
  EXPECT_EQ(cq->status, IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RECV);
  EXPECT_EQ(ibv_wc_read_byte_len(cq), kGrhBytes + 8);
  EXPECT_EQ(ntohl(ibv_wc_read_imm_data(cq)), 3U);
  EXPECT_EQ(ibv_wc_read_qp_num(cq), self.qp()->qp_num);
  EXPECT_EQ(ibv_wc_read_src_qp(cq), peer.card().qpn);
  EXPECT_NE(ibv_wc_read_wc_flags(cq) & IBV_WC_GRH, 0U);
  EXPECT_EQ(ibv_wc_read_slid(cq), 0U);
  EXPECT_EQ(ibv_wc_read_dlid_path_bits(cq), 0);
  EXPECT_LT(ibv_wc_read_sl(cq), 16);
  EXPECT_TRUE(holds(self.buffer.part(kGrhBytes, 8), 1));
  ibv_end_poll(cq);
}

TEST(ExtendedCq, ABatchConsumesOnlyWhatItVisits) {
  Peer peer;
  Endpoint self;
  ibv_cq_ex* cq = extend_cq(self);
  join(peer, self);
  ibv_poll_cq_attr attributes{};
  EXPECT_EQ(ibv_start_poll(cq, &attributes), ENOENT);

  self.post({.id = 0, .lkey = 0});
  for (uint64_t id = 1; id < 4; ++id) self.post({.id = id});
  ASSERT_TRUE(start_poll(cq));
  EXPECT_EQ(cq->status, IBV_WC_LOC_PROT_ERR);
  EXPECT_NE(ibv_wc_read_vendor_err(cq), 0U);
  EXPECT_EQ(ibv_next_poll(cq), 0);
  EXPECT_EQ(cq->wr_id, 1U);
  ibv_end_poll(cq);

  EXPECT_EQ(self.next(), flushed(2));
  ASSERT_TRUE(start_poll(cq));
  EXPECT_EQ(cq->wr_id, 3U);
  EXPECT_EQ(ibv_next_poll(cq), ENOENT);
  ibv_end_poll(cq);
}

TEST(ExtendedCq, AProgramMayPostInsideABatch) {
  Peer peer;
  Endpoint self;
  ibv_cq_ex* cq = extend_cq(self);
  join(peer, self);
  self.post({.op = IBV_WR_RDMA_WRITE, .id = 1});
  ASSERT_TRUE(start_poll(cq));
  EXPECT_EQ(self.try_receive({}), 0);
  EXPECT_EQ(self.try_post({.op = IBV_WR_RDMA_WRITE, .id = 2}), 0);
  ibv_end_poll(cq);
  EXPECT_EQ(self.next(), done(2));
}

}  // namespace
}  // namespace hv::test
