// A request like the one before takes a shortcut. Each rule must hold for it all the same.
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
