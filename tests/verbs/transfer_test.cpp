// Every RC operation, for each size and kind of memory that takes a path of its own.
#include <arpa/inet.h>
#include <gtest/gtest.h>

#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr uint32_t kMiB = 1 << 20;
constexpr uint32_t kMargin = 64;

// Whether the message is at `offset`, with zeros around it. Then wipes it.
bool take(const Buffer& buffer, size_t offset, size_t length, uint32_t seed) {
  const bool exact = holds(buffer.part(0, offset), 0) && holds(buffer.part(offset, length), seed) &&
                     holds(buffer.part(offset + length, kMargin), 0);
  fill(buffer.part(offset, length), 0);
  return exact;
}

void transfer_every_size(Memory memory, unsigned access = kFullAccess) {
  auto [peer, self] = Pair({.bytes = 2 * kMiB + 2 * kPage, .memory = memory, .mr_access = access});
  uint32_t seed = 0;
  for (const uint32_t length : {0U, 1U, 7U, 8U, 9U, 31U, 32U, 33U, 64U, 65U, 1000U, kPage - 1,
                                kPage, kPage + 1, 3 * kPage, 70'001U, 2 * kMiB + 5}) {
    for (const uint64_t offset : {0U, kPage - 5}) {
      if (length > kMiB && offset == 0) continue;
      SCOPED_TRACE(std::to_string(length) + " bytes at " + std::to_string(offset));
      const auto arrived = [&, &target = peer] {
        return target([=](Endpoint& e) { return take(e.buffer, offset, length, seed); });
      };
      const Bytes source = self.buffer.part(offset, length);

      fill(source, ++seed);
      peer.receive({.length = length + kMargin, .offset = offset});
      ASSERT_EQ(self.execute({.length = length, .offset = offset}), IBV_WC_SUCCESS);
      ASSERT_EQ(peer.next().byte_len, length);
      ASSERT_TRUE(arrived());
      if (access != kFullAccess) continue;

      Request rdma{
          .op = IBV_WR_RDMA_WRITE, .length = length, .offset = offset, .remote_offset = offset};
      ASSERT_EQ(self.execute(rdma), IBV_WC_SUCCESS);
      fill(source, 0);
      rdma.op = IBV_WR_RDMA_READ;
      ASSERT_EQ(self.execute(rdma), IBV_WC_SUCCESS);
      ASSERT_TRUE(take(self.buffer, offset, length, seed));
      ASSERT_TRUE(arrived());
    }
  }
}

TEST(Sizes, InPages) { transfer_every_size(Memory::kPages); }
TEST(Sizes, OnTheHeap) { transfer_every_size(Memory::kHeap); }
TEST(Sizes, OnTheStack) { transfer_every_size(Memory::kStack); }
TEST(Sizes, InASharedFile) { transfer_every_size(Memory::kSharedFile); }
// Without remote access, a small message may travel with its completion.
TEST(Sizes, InLocalOnlyPages) { transfer_every_size(Memory::kPages, IBV_ACCESS_LOCAL_WRITE); }
TEST(Sizes, OnTheLocalOnlyHeap) { transfer_every_size(Memory::kHeap, IBV_ACCESS_LOCAL_WRITE); }

TEST(Transfer, CompletionsDescribeTheOperation) {
  auto [peer, self] = Pair();
  for (const auto& [op, opcode] : {std::pair{IBV_WR_SEND, IBV_WC_SEND},
                                   {IBV_WR_SEND_WITH_IMM, IBV_WC_SEND},
                                   {IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE},
                                   {IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE},
                                   {IBV_WR_RDMA_READ, IBV_WC_RDMA_READ},
                                   {IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP},
                                   {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD}}) {
    SCOPED_TRACE(op);
    peer.receive({});
    self.post({.op = op, .id = UINT64_MAX - op});
    const ibv_wc completion = self.next();
    EXPECT_EQ(completion, done(UINT64_MAX - op));
    EXPECT_EQ(completion.opcode, opcode);
    EXPECT_EQ(completion.qp_num, self.qp()->qp_num);
    if (op >= IBV_WR_RDMA_READ) {
      EXPECT_EQ(completion.byte_len, 8U);
    }
  }
}

TEST(Transfer, ASendMayCarryAnImmediate) {
  auto [peer, self] = Pair();
  for (const uint32_t length : {0, 8, 32, 5000}) {
    for (const ibv_wr_opcode op : {IBV_WR_SEND_WITH_IMM, IBV_WR_SEND}) {
      self.receive({.id = length, .length = 2 * kPage});
      EXPECT_EQ(peer.execute({.op = op, .length = length, .immediate = 0x01020304}),
                IBV_WC_SUCCESS);
      const ibv_wc completion = self.next();
      EXPECT_EQ(completion, done(length));
      EXPECT_EQ(completion.opcode, IBV_WC_RECV);
      EXPECT_EQ(completion.byte_len, length);
      EXPECT_EQ(completion.qp_num, self.qp()->qp_num);
      EXPECT_EQ((completion.wc_flags & IBV_WC_WITH_IMM) != 0, op == IBV_WR_SEND_WITH_IMM);
      EXPECT_TRUE(op == IBV_WR_SEND || ntohl(completion.imm_data) == 0x01020304);
    }
  }
}

TEST(Transfer, OnlyAWriteWithAnImmediateTakesAReceiveAndLeavesItsBufferAlone) {
  auto [peer, self] = Pair();
  peer.fill(0, 100, 1);
  self.receive({.id = 1, .length = 4, .offset = kPage});
  EXPECT_EQ(peer.execute({.op = IBV_WR_RDMA_WRITE, .remote_offset = 200}), IBV_WC_SUCCESS);
  EXPECT_TRUE(stays_empty(self.cq));
  peer.post({.op = IBV_WR_RDMA_WRITE_WITH_IMM, .length = 100, .immediate = 77});
  const ibv_wc completion = self.next();
  EXPECT_EQ(completion, done(1));
  EXPECT_EQ(completion.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_NE(completion.wc_flags & IBV_WC_WITH_IMM, 0U);
  EXPECT_EQ(ntohl(completion.imm_data), 77U);
  EXPECT_EQ(completion.byte_len, 100U);
  EXPECT_TRUE(holds(self.buffer.part(0, 100), 1));
  EXPECT_TRUE(holds(self.buffer.part(kPage, 4), 0));
}

TEST(Transfer, AnEmptyRequestNeedsNoKeyAddressOrBuffer) {
  auto [peer, self] = Pair();
  self.links[0].remote.address = 0;
  self.links[0].remote.rkey = 0;
  for (const auto op :
       {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_SEND}) {
    peer.receive({.length = 0});
    EXPECT_EQ(self.execute({.op = op, .length = 0}), IBV_WC_SUCCESS);
  }
  EXPECT_EQ(peer.next().opcode, IBV_WC_RECV_RDMA_WITH_IMM);
  EXPECT_EQ(peer.next(), done(0));
}

TEST(Transfer, InlineDataOfEverySizeArrives) {
  auto [peer, self] = Pair();
  ibv_qp_init_attr initial = self.qp_init_attributes();
  initial.cap.max_inline_data = 1024;
  self.links.push_back({.qp = own(ibv_create_qp(self.pd, &initial))});
  join(peer, self, peer.add_qp(), 1);
  for (const uint32_t length : {1, 8, 32, 33, 220, 1023, 1024}) {
    fill(self.buffer.part(0, length), length);
    peer.receive({.qp = 1});
    for (const auto op : {IBV_WR_SEND, IBV_WR_RDMA_WRITE}) {
      const unsigned flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
      EXPECT_EQ(self.execute({.op = op,
                              .length = length,
                              .remote_offset = kPage,
                              .flags = flags,
                              .lkey = 0,
                              .qp = 1}),
                IBV_WC_SUCCESS);
    }
    EXPECT_EQ(peer.next().byte_len, length);
    EXPECT_TRUE(peer.holds(0, length, length));
    EXPECT_TRUE(peer.holds(kPage, length, length));
  }
}

// Pieces of `total` bytes in falling address order, with gaps between them.
std::vector<ibv_sge> pieces(const Endpoint& e, uint32_t total, uint32_t first) {
  const uint32_t second = (total - first) / 3;
  return {e.sge(11 * kPage + 1, first), e.sge(6 * kPage - 2, second),
          e.sge(7, total - first - second)};
}

std::vector<uint8_t> gather(const std::vector<ibv_sge>& sges) {
  std::vector<uint8_t> bytes;
  for (const ibv_sge& sge : sges) {
    const auto* start = reinterpret_cast<const uint8_t*>(sge.addr);
    bytes.insert(bytes.end(), start, start + sge.length);
  }
  return bytes;
}

void scatter_and_gather(unsigned receiver_access) {
  auto [peer, self] = Pair({}, {.mr_access = receiver_access});
  for (const uint32_t total : {12, 32, 60, 3 * 4096}) {
    SCOPED_TRACE(total);
    const unsigned flags = IBV_SEND_SIGNALED | (total == 60 ? IBV_SEND_INLINE : 0);
    peer.fill(0, total, total);
    const auto mine = pieces(self, total, 5);

    // There and back: a scattering read, a gathering write, a gathering send into a scattering
    // receive.
    ASSERT_EQ(self.try_post({.op = IBV_WR_RDMA_READ}, mine), 0);
    EXPECT_EQ(self.next().byte_len, total);
    auto message = gather(mine);
    EXPECT_TRUE(holds(message, total));

    ASSERT_EQ(
        self.try_post({.op = IBV_WR_RDMA_WRITE, .remote_offset = 4 * kPage, .flags = flags}, mine),
        0);
    EXPECT_EQ(self.next(), done(0));
    EXPECT_TRUE(peer.holds(4 * kPage, total, total));

    fill(self.buffer.all(), 0);
    ASSERT_EQ(self.try_receive({}, mine), 0);
    peer([=](Endpoint& e) {
      ASSERT_EQ(
          e.try_post({.flags = flags}, {e.sge(0, 1), e.sge(4 * kPage + 1, 8), e.sge(9, total - 9)}),
          0);
      EXPECT_EQ(e.next(), done(0));
    });
    EXPECT_EQ(self.next().byte_len, total);
    message = gather(mine);
    EXPECT_TRUE(holds(message, total));
    for (const ibv_sge& sge : mine) fill({reinterpret_cast<uint8_t*>(sge.addr), sge.length}, 0);
    EXPECT_TRUE(holds(self.buffer.all(), 0));
  }
}

TEST(Transfer, ScatterAndGather) { scatter_and_gather(kFullAccess); }
TEST(Transfer, ScatterAndGatherInLocalOnlyMemory) { scatter_and_gather(IBV_ACCESS_LOCAL_WRITE); }

TEST(Transfer, AFencedSendCarriesWhatTheReadBeforeItFetched) {
  auto [peer, self] = Pair();
  peer.fill(0, 8 * kPage, 1);
  peer.receive({.length = 8 * kPage, .offset = 8 * kPage});
  self.post({.op = IBV_WR_RDMA_READ, .length = 8 * kPage, .flags = 0});
  EXPECT_EQ(self.execute({.length = 8 * kPage, .flags = IBV_SEND_SIGNALED | IBV_SEND_FENCE}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(peer.next(), done(0));
  EXPECT_TRUE(peer.holds(8 * kPage, 8 * kPage, 1));
}

TEST(Transfer, MoreReadsThanMaxRdAtomicWaitTheirTurn) {
  auto [peer, self] = Pair();
  peer.fill(0, 16 * kPage, 1);
  for (uint64_t id = 0; id < 16; ++id) {
    self.post({.op = IBV_WR_RDMA_READ,
               .id = id,
               .length = kPage,
               .offset = id * kPage,
               .remote_offset = id * kPage});
  }
  for (uint64_t id = 0; id < 16; ++id) EXPECT_EQ(self.next(), done(id));
  EXPECT_TRUE(holds(self.buffer.all(), 1));
}

TEST(Atomics, FetchAndAddReturnsTheOldValueAndWraps) {
  auto [peer, self] = Pair();
  uint64_t expected = 0;
  for (const uint64_t step : {uint64_t{5}, uint64_t{1} << 40, UINT64_MAX, uint64_t{0}}) {
    EXPECT_EQ(
        self.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .remote_offset = 8, .compare_add = step}),
        IBV_WC_SUCCESS);
    EXPECT_EQ(self.buffer.word(0), expected);
    expected += step;
    EXPECT_EQ(peer.word(8), expected);
  }
  EXPECT_EQ(peer.word(0) | peer.word(16), 0U);
}

TEST(Atomics, CompareAndSwapStoresOnlyOnAMatch) {
  auto [peer, self] = Pair();
  const auto exchange = [&e = self](uint64_t compare, uint64_t swap) {
    EXPECT_EQ(e.execute({.op = IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = compare, .swap = swap}),
              IBV_WC_SUCCESS);
    return e.buffer.word(0);
  };
  constexpr uint64_t kValue = 0x0102030405060708;
  EXPECT_EQ(exchange(0, kValue), 0U);
  EXPECT_EQ(exchange(kValue & UINT32_MAX, 1), kValue);
  EXPECT_EQ(peer.word(0), kValue);
  EXPECT_EQ(exchange(kValue, 2), kValue);
  EXPECT_EQ(peer.word(0), 2U);
}

TEST(Atomics, TheResultMayGoToAnUnalignedBuffer) {
  auto [peer, self] = Pair();
  peer.fill(0, 8, 1);
  EXPECT_EQ(self.execute({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .offset = kPage - 3}), IBV_WC_SUCCESS);
  EXPECT_TRUE(take(self.buffer, kPage - 3, 8, 1));
}

}  // namespace
}  // namespace hv::test
