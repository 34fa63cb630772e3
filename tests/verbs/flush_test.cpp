// RDMA FLUSH and ATOMIC WRITE.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "../../src/base/newer_verbs.hpp"
#include "support/peer.hpp"

namespace {

// What this process's msync has been asked, and how it is to answer.
std::atomic<uintptr_t> synced_from;
std::atomic<size_t> synced_length;
std::atomic<bool> sync_held;
std::atomic<int> sync_error;

}  // namespace

extern "C" [[gnu::visibility("default")]] int msync(void* address, size_t length, int flags) {
  synced_length = length;
  synced_from = reinterpret_cast<uintptr_t>(address);
  hv::test::eventually([] { return !sync_held; });
  if (sync_error != 0) return errno = sync_error, -1;
  return static_cast<int>(syscall(SYS_msync, address, length, flags));
}

namespace hv::test {
namespace {

constexpr unsigned kDurable = kFullAccess | newer::kAccessFlushPersistent;

// The test is the target, and the peer the requester.
struct Flush : testing::Test, Pair {
  Flush() : Pair({.send_ops = newer::kQpExWithFlush | IBV_QP_EX_WITH_ATOMIC_WRITE}) {}

  int post(const ibv_mr& region, size_t offset, size_t length,
           uint8_t placement = newer::kFlushPersistent, uint8_t level = newer::kFlushRange) {
    return peer([=](Endpoint& e) {
      ibv_qp_ex* qp = start(e);
      newer::wr_flush(qp)(qp, region.rkey, address_of(region.addr) + offset, length, placement,
                          level);
      return ibv_wr_complete(qp);
    });
  }

  ibv_wc write_atomically(const ibv_mr& region, size_t offset, uint64_t value) {
    return peer([=](Endpoint& e) {
      ibv_qp_ex* qp = start(e);
      ibv_wr_atomic_write(qp, region.rkey, address_of(region.addr) + offset, &value);
      require_zero(ibv_wr_complete(qp), "ibv_wr_complete");
      return e.next();
    });
  }

  static ibv_qp_ex* start(Endpoint& e) {
    ibv_qp_ex* qp = ibv_qp_to_qp_ex(e.qp());
    ibv_wr_start(qp);
    qp->wr_id = 1;
    qp->wr_flags = IBV_SEND_SIGNALED;
    return qp;
  }

  Buffer file{8 * kPage, Memory::kSharedFile};
  Owned<ibv_mr> durable = register_memory(self.pd, file.all(), kDurable);
};

TEST_F(Flush, CompletesOnlyAfterTheRangeIsSynced) {
  sync_held = true;
  ASSERT_EQ(post(*durable, kPage + 100, kPage), 0);
  ASSERT_TRUE(eventually([] { return synced_from != 0; }));
  EXPECT_TRUE(peer([](Endpoint& e) { return stays_empty(e.cq); }));
  sync_held = false;
  const ibv_wc completion = peer.next();
  EXPECT_EQ(completion, done(1));
  EXPECT_EQ(completion.opcode, newer::kWcFlush);
  EXPECT_EQ(synced_from, address_of(file.data()) + kPage);
  EXPECT_EQ(synced_length, kPage + 100);
}

TEST_F(Flush, ThatTakesLongHoldsUpNothingElse) {
  sync_held = true;
  ASSERT_EQ(post(*durable, 0, kPage), 0);
  ASSERT_TRUE(eventually([] { return synced_from != 0; }));
  // Connecting takes the control mutex, and an atomic needs the background thread.
  const size_t theirs = peer.add_qp();
  join(peer, self, theirs, self.add_qp());
  peer.post({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .id = 2, .compare_add = 1, .qp = theirs});
  EXPECT_EQ(peer.next(), done(2));
  sync_held = false;
  EXPECT_EQ(peer.next(), done(1));
}

TEST_F(Flush, OfTheRegionSyncsAllOfIt) {
  for (int i = 0; i < 3; ++i) {
    synced_length = 0;
    ASSERT_EQ(post(*durable, 100, 1, newer::kFlushPersistent, newer::kFlushRegion), 0);
    EXPECT_EQ(peer.next(), done(1));
    EXPECT_EQ(synced_length, file.size());
  }
}

TEST_F(Flush, FailsIfTheSyncDoes) {
  sync_error = EIO;
  ASSERT_EQ(post(*durable, 0, 8), 0);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_REM_OP_ERR));
}

TEST_F(Flush, KeepsInsideItsRegion) {
  ASSERT_EQ(post(*durable, kPage, file.size()), 0);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_REM_ACCESS_ERR));
  EXPECT_EQ(synced_from, 0U);
}

TEST_F(Flush, NeedsTheAccessFlagOfItsPlacement) {
  const auto visible = register_memory(self.pd, self.buffer.all(), newer::kAccessFlushGlobal);
  ASSERT_EQ(post(*visible, 0, 8, newer::kFlushGlobal), 0);
  EXPECT_EQ(peer.next(), done(1));
  EXPECT_EQ(post(*visible, 0, 8, 4), EINVAL);
  ASSERT_EQ(post(*visible, 0, 8), 0);
  EXPECT_EQ(peer.next(), failed(1, IBV_WC_REM_ACCESS_ERR));
}

TEST_F(Flush, IsNotOfferedForMemoryThatNoFileKeeps) {
  EXPECT_EQ(refusal(ibv_reg_mr(self.pd, self.buffer.data(), kPage, kDurable)), EINVAL);
  void* shared = mmap(nullptr, kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  EXPECT_EQ(refusal(ibv_reg_mr(self.pd, shared, kPage, kDurable)), EINVAL);
  munmap(shared, kPage);
}

TEST_F(Flush, AndAnAtomicWriteWorkOnDemand) {
  const auto paged = register_memory(self.pd, file.all(),
                                     kDurable | newer::kAccessFlushGlobal | IBV_ACCESS_ON_DEMAND);
  EXPECT_EQ(write_atomically(*paged, kPage, 7), done(1));
  EXPECT_EQ(file.word(kPage), 7U);
  for (const uint8_t placement : {newer::kFlushGlobal, newer::kFlushPersistent}) {
    ASSERT_EQ(post(*paged, kPage, 8, placement), 0);
    EXPECT_EQ(peer.next(), done(1));
  }
  EXPECT_EQ(synced_from, address_of(file.data()) + kPage);
}

using AtomicWrite = Flush;

TEST_F(AtomicWrite, StoresOneAlignedWord) {
  const ibv_wc completion = write_atomically(*durable, 16, 0x0102030405060708);
  EXPECT_EQ(completion, done(1));
  EXPECT_EQ(completion.opcode, IBV_WC_ATOMIC_WRITE);
  EXPECT_EQ(file.word(16), 0x0102030405060708U);
  EXPECT_EQ(write_atomically(*self.mr, 8, 7), done(1));
  EXPECT_EQ(self.buffer.word(8), 7U);
  EXPECT_EQ(write_atomically(*durable, 4, 1), failed(1, IBV_WC_REM_INV_REQ_ERR));
  EXPECT_EQ(file.word(0) | file.word(8), 0U);
}

}  // namespace
}  // namespace hv::test
