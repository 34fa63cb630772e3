// An unsignaled write with immediate may travel with its CQE, to a target whose CQ is armed. It
// still lands in order, and without a poll.
#include <gtest/gtest.h>

#include "promises/restrictions.hpp"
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
  Peer doomed;
  Endpoint self;
};

TEST_F(WriteToASleeper, TakesNoSystemCallOnItsMemory) {
  const size_t qp = target.add_qp();
  join(doomed, target, 0, qp);
  target.receive({.id = 2, .qp = qp});
  doomed([](Endpoint& e) {
    kill_at_system_call(SYS_process_vm_writev);
    fill(e.buffer.part(0, kLength), 1);
    e.post(kUnsignaled);
  });
  const ibv_wc completion = target.next();
  EXPECT_EQ(completion.wr_id, 2U);
  EXPECT_EQ(completion.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_EQ(completion.byte_len, kLength);
  EXPECT_TRUE(landed());
  EXPECT_TRUE(target.holds(0, kLength, 0)) << "the receive's own buffer";
}

TEST_F(WriteToASleeper, LandsThoughTheCqIsNeverPolled) {
  self.post(kUnsignaled);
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

TEST_F(WriteToASleeper, IsReadBackFromAStoppedTarget) {
  const Stopped stopped(target);
  self.post(kUnsignaled);
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ,
                          .length = kLength,
                          .offset = 8192,
                          .remote_offset = kUnsignaled.remote_offset}),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(self.buffer.part(8192, kLength), 1));
}

TEST_F(WriteToASleeper, LandsBeforeDeregistrationAndNotAgain) {
  self.post(kUnsignaled);
  target([](Endpoint& e) { e.mr.reset(); });
  EXPECT_TRUE(landed());
  target.fill(kUnsignaled.remote_offset, kLength, 2);
  EXPECT_EQ(target.next().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(target.holds(kUnsignaled.remote_offset, kLength, 2));
}

}  // namespace
}  // namespace hv::test
