// UC and UD: what they carry, and what they drop without a word.
#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <netinet/ip.h>

#include <cstring>

#include "support/peer.hpp"

namespace hv::test {
namespace {

const Options kUc{.type = IBV_QPT_UC};
const Options kUd{.type = IBV_QPT_UD};
constexpr uint32_t kMtu = 4096;

void expect_drop_without_a_receive(const Options& options) {
  auto [peer, self] = Pair(options);
  EXPECT_EQ(self.execute({.length = 1}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.receives_nothing());
  peer.receive({});
  EXPECT_EQ(self.execute({.length = 2}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next().byte_len, options.type == IBV_QPT_UD ? kGrhBytes + 2 : 2);
}

void expect_sqe_after_a_local_error(const Options& options) {
  auto [peer, self] = Pair(options);
  self.receive({.id = 5});
  self.post({.id = 1, .lkey = 0});
  self.post({.id = 2});
  EXPECT_EQ(self.next(), failed(1, IBV_WC_LOC_PROT_ERR));
  EXPECT_EQ(self.next(), flushed(2));
  EXPECT_EQ(state_of(self.qp()), IBV_QPS_SQE);

  EXPECT_EQ(peer.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(5));

  ASSERT_EQ(set_state(self.qp(), IBV_QPS_RTS), 0);
  peer.receive({.id = 6});
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(6));
}

void expect_success_towards_a_dead_peer(const Options& options) {
  auto [peer, self] = Pair(options);
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  peer.kill();
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_EQ(state_of(self.qp()), IBV_QPS_RTS);
}

TEST(Uc, DropsASendWithoutAReceive) { expect_drop_without_a_receive(kUc); }
TEST(Ud, DropsASendWithoutAReceive) { expect_drop_without_a_receive(kUd); }
TEST(Uc, ALocalErrorStopsOnlyTheSendQueue) { expect_sqe_after_a_local_error(kUc); }
TEST(Ud, ALocalErrorStopsOnlyTheSendQueue) { expect_sqe_after_a_local_error(kUd); }
TEST(Uc, DoesNotNoticeADeadPeer) { expect_success_towards_a_dead_peer(kUc); }
TEST(Ud, DoesNotNoticeADeadPeer) { expect_success_towards_a_dead_peer(kUd); }

TEST(Uc, CarriesSendsAndWritesOfSeveralPackets) {
  auto [peer, self] = Pair(kUc);
  static const uint32_t kLength = 3 * kPage + 1;
  fill(self.buffer.part(0, kLength), 1);
  peer.receive({.id = 1, .length = kLength});
  peer.receive({.id = 2, .length = 0});
  EXPECT_EQ(self.execute({.length = kLength}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute(
                {.op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = kLength, .remote_offset = 4 * kPage}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_EQ(peer.next(), done(2));
  EXPECT_TRUE(peer.holds(0, kLength, 1));
  EXPECT_TRUE(peer.holds(4 * kPage, kLength, 1));
}

TEST(Uc, HasNoReadsOrAtomics) {
  auto [peer, self] = Pair(kUc);
  for (const auto op : {IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    EXPECT_EQ(self.try_post({.op = op}), EINVAL);
  }
}

TEST(Uc, DropsAForbiddenWriteAndGoesOn) {
  auto [peer, self] = Pair(kUc);
  fill(self.buffer.all(), 1);
  peer.receive({.id = 1});
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .rkey = 0}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE, .remote_offset = 16 * kPage - 4}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute({.length = 0}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_TRUE(peer.untouched());
}

TEST(Uc, IgnoresAnRcRequester) {
  auto [peer, self] = Pair(kUc, {.timeout = 8, .retry_cnt = 1});
  fill(self.buffer.all(), 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_WRITE}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_TRUE(peer.untouched());
}

void expect_datagrams(unsigned access) {
  auto [peer, self] = Pair({.type = IBV_QPT_UD, .mr_access = access});
  for (const uint32_t length : {0U, 1U, 32U, 33U, kMtu}) {
    SCOPED_TRACE(length);
    fill(self.buffer.all(), 0);
    peer.fill(0, length, 1);
    self.receive({.id = 1, .length = kGrhBytes + length});
    EXPECT_EQ(peer.execute({.op = IBV_WR_SEND_WITH_IMM, .length = length, .immediate = 9}),
              IBV_WC_SUCCESS);
    const ibv_wc completion = self.next();
    EXPECT_EQ(completion, done(1));
    EXPECT_EQ(completion.byte_len, kGrhBytes + length);
    EXPECT_EQ(completion.src_qp, peer.card().qpn);
    EXPECT_EQ(completion.wc_flags & (IBV_WC_GRH | IBV_WC_WITH_IMM),
              unsigned{IBV_WC_GRH | IBV_WC_WITH_IMM});
    EXPECT_EQ(ntohl(completion.imm_data), 9U);
    EXPECT_TRUE(holds(self.buffer.part(kGrhBytes, length), 1));
    EXPECT_TRUE(holds(self.buffer.part(kGrhBytes + length, 64), 0));

    iphdr header{};
    memcpy(&header, self.buffer.data() + 20, sizeof header);
    EXPECT_EQ(self.buffer.data()[20], 0x45);
    EXPECT_EQ(header.protocol, IPPROTO_UDP);
    EXPECT_EQ(ntohl(header.saddr), INADDR_LOOPBACK);
    EXPECT_EQ(ntohl(header.daddr), INADDR_LOOPBACK);
    // rdma-core tells IPv4 from IPv6 by this checksum.
    uint32_t sum = 0;
    for (size_t i = 20; i < 40; i += 2)
      sum += self.buffer.data()[i] << 8 | self.buffer.data()[i + 1];
    EXPECT_EQ(sum % 0xffff, 0U);
  }
}

TEST(Ud, ADatagramFollowsItsIpHeader) { expect_datagrams(kFullAccess); }
TEST(Ud, TheSameInLocalOnlyMemory) { expect_datagrams(IBV_ACCESS_LOCAL_WRITE); }

TEST(Ud, TheHeaderMayHaveAnSgeOfItsOwn) {
  auto [peer, self] = Pair({.type = IBV_QPT_UD, .srq_depth = 2});
  peer.fill(0, 100, 1);
  ASSERT_EQ(self.try_receive({}, {self.sge(kPage, kGrhBytes), self.sge(0, 100)}), 0);
  EXPECT_EQ(peer.execute({.length = 100}), IBV_WC_SUCCESS);
  EXPECT_EQ(self.next(), done(0));
  EXPECT_TRUE(holds(self.buffer.part(0, 100), 1));
}

TEST(Ud, AServerAnswersStrangersFromTheirCompletions) {
  Peer first(kUd);
  Peer second(kUd);
  Endpoint self(kUd);
  self.connect(self.card());
  for (Peer* client : {&first, &second, &first}) {
    client->connect(self.card());
    client->receive({.id = 2});
    self.receive({});
    EXPECT_EQ(client->execute({}), IBV_WC_SUCCESS);
    ibv_wc request = self.next();
    auto* header = reinterpret_cast<ibv_grh*>(self.buffer.data());
    self.links[0].ah = own(ibv_create_ah_from_wc(self.pd, &request, header, 1));
    self.links[0].remote.qpn = request.src_qp;
    EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
    EXPECT_EQ(client->next(), done(2));
  }
}

TEST(Ud, TheQkeyMustMatchUnlessItsTopBitAsksForTheQpsOwn) {
  auto [peer, self] = Pair(kUd);
  peer.receive({});
  ibv_send_wr* bad = nullptr;
  for (const uint32_t qkey : {kQkey + 1, 0x80000000}) {
    ibv_send_wr wr = self.work_request({.op = IBV_WR_SEND_WITH_IMM, .immediate = qkey});
    wr.wr.ud.remote_qkey = qkey;
    ASSERT_EQ(ibv_post_send(self.qp(), &wr, &bad), 0);
    EXPECT_EQ(self.next(), done(0));
  }
  EXPECT_EQ(ntohl(peer.next().imm_data), 0x80000000);
}

TEST(Ud, DropsWhatGoesToAQpThatCannotTakeIt) {
  Peer peer;
  Endpoint self(kUd);
  peer.connect(self.card());
  peer.receive({});
  self.connect(peer.card());
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(peer.receives_nothing());

  const size_t idle = self.add_qp();
  self.connect(self.card(), idle, IBV_QPS_INIT);
  self.receive({.qp = idle});
  self.connect(self.card(idle));
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(self.cq));
}

TEST(Ud, HasOnlySends) {
  auto [peer, self] = Pair(kUd);
  for (const auto op : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ,
                        IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    EXPECT_EQ(self.try_post({.op = op}), EINVAL);
  }
}

TEST(Ud, ADatagramIsAtMostTheMtu) {
  auto [peer, self] = Pair(kUd);
  peer.receive({.length = 2 * kMtu});
  EXPECT_EQ(self.execute({.length = kMtu + 1}), IBV_WC_LOC_LEN_ERR);
  EXPECT_TRUE(peer.receives_nothing());
}

TEST(Ud, AReceiveWithoutRoomForTheHeaderFailsAlone) {
  auto [peer, self] = Pair(kUd);
  fill(self.buffer.all(), 1);
  peer.receive({.id = 1, .length = 100});
  EXPECT_EQ(self.execute({.length = 100}), IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_LOC_LEN_ERR));
  EXPECT_TRUE(peer.holds(100, kPage, 0));
}

TEST(Ud, AnAddressHandleNeedsAGrhAPortAndAGid) {
  const Endpoint self(kUd);
  const auto attempt = [&](auto spoil) {
    ibv_ah_attr path = self.path_to(self.card());
    spoil(path);
    return refusal(ibv_create_ah(self.pd, &path));
  };
  EXPECT_EQ(attempt([](ibv_ah_attr& path) { path.dlid = 0xc000; }), 0);
  EXPECT_EQ(attempt([](ibv_ah_attr& path) { path.is_global = 0; }), EINVAL);
  EXPECT_EQ(attempt([](ibv_ah_attr& path) { path.port_num = 2; }), EINVAL);
  EXPECT_EQ(attempt([](ibv_ah_attr& path) { path.grh.sgid_index = 255; }), EINVAL);
}

}  // namespace
}  // namespace hv::test
