// A write with immediate lands at once and in order, although it is unsignaled and its target
// sleeps.
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr uint32_t kLength = 3000;
constexpr Request kUnsignaled{
    .op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = kLength, .remote_offset = 4096, .flags = 0};

class WriteToASleeper : public testing::Test {
 protected:
  WriteToASleeper() {
    join(target, self);
    EXPECT_EQ(self.execute({.op = kWrite}), IBV_WC_SUCCESS);
    target.receive({.id = 1});
    EXPECT_EQ(target([](Endpoint& e) { return ibv_req_notify_cq(e.cq, 0); }), 0);
    fill(self.buffer.part(0, kLength), 1);
  }

  bool landed() { return target.holds(kUnsignaled.remote_offset, kLength, 1); }

  Peer target;
  Peer other;
  Endpoint self;
};

TEST_F(WriteToASleeper, LandsBeforeItsEvent) {
  // The first event of a channel takes another way than the later ones.
  for (uint32_t seed = 1; seed < 4; ++seed) {
    fill(self.buffer.part(0, kLength), seed);
    self.post(kUnsignaled);
    target([seed](Endpoint& e) {
      ibv_cq* cq = nullptr;
      void* context = nullptr;
      require_zero(ibv_get_cq_event(e.channel, &cq, &context), "ibv_get_cq_event");
      EXPECT_TRUE(holds(e.buffer.part(kUnsignaled.remote_offset, kLength), seed));
      ibv_ack_cq_events(cq, 1);
      EXPECT_EQ(e.next().byte_len, kLength);
      e.receive({});
      require_zero(ibv_req_notify_cq(cq, 0), "ibv_req_notify_cq");
    });
  }
}

TEST_F(WriteToASleeper, LandsThoughItsRequesterStops) {
  const size_t qp = target.add_qp();
  join(other, target, 0, qp);
  target.receive({.qp = qp});
  other.fill(0, kLength, 1);
  other.post(kUnsignaled);
  const Stopped stopped(other);
  EXPECT_TRUE(eventually([&] { return landed(); }));
}

TEST_F(WriteToASleeper, LandsBeforeALaterWriteElsewhere) {
  target.launch([](Endpoint& e) {
    const auto* flag = reinterpret_cast<const uint64_t*>(e.buffer.data());
    const auto end = Clock::now() + kDeadline;
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) == 0 && Clock::now() < end) continue;
    EXPECT_TRUE(holds(e.buffer.part(kUnsignaled.remote_offset, kLength), 1));
  });
  self.post(kUnsignaled);
  self.post({.op = kWrite, .flags = 0});
  target.result();
}

TEST_F(WriteToASleeper, LandsBeforeALaterRequestCompletes) {
  target.receive({.id = 2});
  self.post(kUnsignaled);
  EXPECT_EQ(self.execute({}), IBV_WC_SUCCESS);
  EXPECT_TRUE(landed());
}

}  // namespace
}  // namespace hv::test
