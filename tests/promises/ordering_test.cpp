// When a request's bytes may be seen: in order, the last ones last, and never after deregistration.
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstring>

#include "support/peer.hpp"

namespace hv::test {
namespace {

template <class T>
T load(T& place) {
  return __atomic_load_n(&place, __ATOMIC_ACQUIRE);
}

// Looks without pause, to catch the very moment of the change; but not for a whole time slice.
bool becomes(uint8_t& byte, uint8_t value) {
  return eventually([&] {
    for (int spin = 0; spin < 200; ++spin) {
      if (load(byte) == value) return true;
    }
    return false;
  });
}

TEST(Order, EachRequestSeesThoseBeforeIt) {
  auto [peer, self] = Pair();
  fill(self.buffer.part(0, 2 * kPage), 1);
  self.buffer.word(2 * kPage) = 40;
  peer.receive({.length = 8, .offset = 8});
  self.post({.op = kWrite, .length = 2 * kPage, .flags = 0});
  self.post({.op = kWrite, .offset = 2 * kPage, .flags = IBV_SEND_INLINE});
  self.post({.offset = 2 * kPage, .flags = 0});
  self.post({.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .offset = 3 * kPage, .flags = 0, .compare_add = 2});
  EXPECT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .length = 16, .offset = 4 * kPage}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(self.buffer.word(3 * kPage), 40U);
  EXPECT_EQ(self.buffer.word(4 * kPage), 42U);
  EXPECT_EQ(self.buffer.word(4 * kPage + 8), 40U);
}

// A small send may travel with its completion, and reach its buffer only when that is polled.
struct PayloadPair : Pair {
  PayloadPair() : Pair({}, {.mr_access = IBV_ACCESS_LOCAL_WRITE}) {}

  void send(uint32_t length, uint32_t seed, size_t qp = 0) {
    self.receive({.qp = qp});
    peer.fill(0, length, seed);
    EXPECT_EQ(peer.execute({.length = length, .qp = qp}), IBV_WC_SUCCESS);
  }

  bool ends_with(int completions, uint32_t length, uint32_t seed) const {
    for (int i = 0; i < completions; ++i) EXPECT_EQ(self.next(), done(0));
    return holds(self.buffer.part(0, length), seed);
  }
};

TEST(Order, ASmallSendDoesNotOverwriteALaterSend) {
  PayloadPair pair;
  for (const uint32_t later : {8, 1000}) {
    pair.send(8, 1);
    pair.send(later, 2);
    EXPECT_TRUE(pair.ends_with(2, later, 2));
  }
}

TEST(Order, ASmallSendDoesNotOverwriteALaterWrite) {
  PayloadPair pair;
  // Even if the buffer gets its remote access only while the send waits to be polled.
  pair.send(8, 1);
  const auto mr = register_memory(pair.self.pd, pair.self.buffer.all());
  pair.peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  for (const uint32_t seed : {2, 4}) {
    pair.peer.fill(0, 8, seed);
    EXPECT_EQ(pair.peer.execute({.op = kWrite}), IBV_WC_SUCCESS);
    EXPECT_TRUE(pair.ends_with(1, 8, seed));
    pair.send(8, 3);
  }
}

TEST(Order, AReceiveCompletionVouchesForEarlierWrites) {
  static const uint32_t kLength = 12 * kPage + 5;
  auto [peer, self] = Pair();
  for (uint32_t round = 1; round <= 100; ++round) {
    self.receive({.length = 0});
    peer.launch([=](Endpoint& e) {
      fill(e.buffer.part(0, kLength), round);
      e.post({.op = kWrite, .length = kLength, .flags = 0});
      EXPECT_EQ(e.execute({.length = 0}), IBV_WC_SUCCESS);
    });
    EXPECT_EQ(self.next(), done(0));
    EXPECT_TRUE(holds(self.buffer.part(0, kLength), round));
    peer.result();
  }
}

void expect_last_byte_last(Memory memory) {
  auto [peer, self] = Pair({.bytes = 1 << 20, .memory = memory});
  uint8_t value = 0;
  // memcpy writes the two ends first for some of these sizes, and runs backwards for others.
  for (const uint32_t length : {2U, 24U, 100U, 300U, 2000U, kPage, 65'536U, 1'000'003U}) {
    const Bytes target = self.buffer.part(0, length);
    for (int round = 0; round < (length > 65'536 ? 6 : 30); ++round) {
      ++value;
      peer.launch([=](Endpoint& e) {
        memset(e.buffer.data(), value, length);
        EXPECT_EQ(e.execute({.op = kWrite, .length = length}), IBV_WC_SUCCESS);
      });
      ASSERT_TRUE(becomes(target.back(), value));
      // Sampled, since reading every byte would give the late ones time to land.
      for (size_t step = length - 1; step > 0; step /= 2) {
        ASSERT_EQ(load(target[length - 1 - step]), value) << length << " bytes";
      }
      peer.result();
    }
  }
}

TEST(LastByte, LandsLastInPages) { expect_last_byte_last(Memory::kPages); }
TEST(LastByte, LandsLastOnTheHeap) { expect_last_byte_last(Memory::kHeap); }

TEST(LastByte, APolledWordIsNeverTorn) {
  constexpr uint64_t kWrites = 20'000;
  constexpr uint64_t kHalves = 0x1'0000'0001;
  auto [peer, self] = Pair();
  peer.launch([](Endpoint& e) {
    for (uint64_t n = 1; n <= kWrites; ++n) {
      e.buffer.word(0) = n * kHalves;
      ASSERT_EQ(e.execute({.op = kWrite}), IBV_WC_SUCCESS);
    }
  });
  uint64_t seen = 0;
  EXPECT_TRUE(eventually([&, &e = self] {
    for (int spin = 0; spin < 2000; ++spin) {
      const uint64_t now = load(e.buffer.word(0));
      if (now % kHalves != 0 || now < seen) return true;
      seen = now;
    }
    return seen == kWrites * kHalves;
  }));
  EXPECT_EQ(seen, kWrites * kHalves);
  peer.result();
}

constexpr uint64_t kAdds = 10'000;

void add_up(Endpoint& e, bool by_swapping) {
  uint64_t guess = 0;
  for (uint64_t added = 0, tries = 0; added < kAdds && tries < 100 * kAdds; ++tries) {
    const Request add{.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 1};
    const Request swap{.op = IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = guess, .swap = guess + 1};
    require_zero(e.execute(by_swapping ? swap : add), "an atomic");
    const bool won = !by_swapping || e.buffer.word(0) == guess;
    added += won;
    guess = e.buffer.word(0) + won;
  }
}

// One word is reached through a region of whole pages, through one too small to map, by a
// zero-based address, and from a context of the target's own process.
void expect_atomicity(Memory memory) {
  const Shared<std::atomic<int>> ready;
  std::array<Peer, 3> peers;
  Endpoint target({.memory = memory});
  Endpoint local;
  const Bytes word = target.buffer.part(kPage + 64, 8);
  const auto small = register_memory(target.pd, word);
  const auto zero_based = register_memory(target.pd, word, kFullAccess | IBV_ACCESS_ZERO_BASED);
  const std::array<std::pair<uint64_t, uint32_t>, 3> ways{
      {{address_of(word.data()), target.mr->rkey},
       {address_of(word.data()), small->rkey},
       {0, zero_based->rkey}}};
  join(local, target);
  local.aim_at(*small);
  for (Peer& peer : peers) join(peer, target, 0, target.add_qp());
  for (size_t i = 0; i < peers.size(); ++i) {
    peers[i].launch([way = ways[i], i, count = ready.get()](Endpoint& e) {
      std::tie(e.links[0].remote.address, e.links[0].remote.rkey) = way;
      ++*count;
      eventually([&] { return *count == 3; });
      add_up(e, i == 0);
    });
  }
  eventually([&] { return *ready.get() == 3; });
  add_up(local, false);
  for (Peer& peer : peers) peer.result();
  EXPECT_EQ(target.buffer.word(kPage + 64), 4 * kAdds);
}

TEST(Atomicity, HoldsAcrossTheWaysToPrivateMemory) { expect_atomicity(Memory::kPages); }
TEST(Atomicity, HoldsAcrossTheWaysToAFile) { expect_atomicity(Memory::kSharedFile); }

// No process is the word's one owner: each has registered it, and adds through a QP of its own.
TEST(Atomicity, HoldsAcrossTheLoopbackQpsOfTwoProcesses) {
  const Buffer shared(kPage, Memory::kSharedFile);
  std::array<Peer, 2> peers;
  for (Peer& peer : peers) {
    peer.launch([bytes = shared.all()](Endpoint& e) {
      e.connect(e.card());
      e.aim_at(*keep(register_memory(e.pd, bytes)));
      std::atomic_ref ready(bytes[64]);
      ++ready;
      eventually([&] { return ready == 2; });
      add_up(e, false);
    });
  }
  for (Peer& peer : peers) peer.result();
  EXPECT_EQ(shared.word(0), 2 * kAdds);
}

// Deregisters in the middle of a stream of requests, then looks for a late byte.
void deregister_under_fire(ibv_wr_opcode op, Memory memory) {
  static const uint32_t kLength = 64 * kPage;
  auto [peer, self] = Pair({.bytes = kLength, .memory = memory});
  peer.fill(0, kLength, 1);
  for (int round = 0; round < 20; ++round) {
    const size_t qp = self.add_qp();
    join(peer, self, peer.add_qp(), qp);
    for (int i = 0; i < 16; ++i) self.receive({.length = kLength, .qp = qp});
    peer.launch([=](Endpoint& e) {
      ibv_wc_status status = IBV_WC_SUCCESS;
      const auto end = Clock::now() + kDeadline;
      while (status == IBV_WC_SUCCESS && Clock::now() < end) {
        status = e.execute({.op = op, .length = kLength, .qp = qp});
      }
      return status;
    });
    ASSERT_TRUE(eventually([&, &e = self] { return load(*e.buffer.data()) != 0; }));
    const uint32_t lkey = self.mr->lkey;
    self.mr.reset();
    fill(self.buffer.all(), 0);
    // A sender that has used up the receives needs one more to fail on.
    for (ibv_wc completion{}; ibv_poll_cq(self.cq, 1, &completion) == 1;) continue;
    self.try_receive({.length = kLength, .lkey = lkey, .qp = qp});
    EXPECT_EQ(peer.result<ibv_wc_status>(),
              op == kWrite ? IBV_WC_REM_ACCESS_ERR : IBV_WC_REM_OP_ERR);
    ASSERT_TRUE(holds(self.buffer.all(), 0));
    self.links[qp].qp.reset();
    self.mr = register_memory(self.pd, self.buffer.all());
  }
}

TEST(Deregistration, EndsWritesToPages) { deregister_under_fire(kWrite, Memory::kPages); }
TEST(Deregistration, EndsWritesToAFile) { deregister_under_fire(kWrite, Memory::kSharedFile); }
TEST(Deregistration, EndsSendsToAFile) { deregister_under_fire(IBV_WR_SEND, Memory::kSharedFile); }

TEST(Deregistration, DeliversASmallSendFirstAndNotAgain) {
  PayloadPair pair;
  pair.send(8, 1);
  pair.self.mr.reset();
  EXPECT_TRUE(holds(pair.self.buffer.part(0, 8), 1));
  fill(pair.self.buffer.part(0, 8), 2);
  EXPECT_TRUE(pair.ends_with(1, 8, 2));
}

TEST(Reregistration, SendsLaterPayloadsToTheNewPages) {
  auto [peer, self] = Pair();
  const Buffer before(kPage);
  const Buffer after(kPage);
  constexpr unsigned kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_ZERO_BASED;
  const auto mr = register_memory(self.pd, before.all(), kAccess);
  const auto send = [&, &from = peer, &to = self](uint32_t seed) {
    require_zero(to.try_receive({}, {{0, 16, mr->lkey}}), "ibv_post_recv");
    from.fill(0, 16, seed);
    EXPECT_EQ(from.execute({.length = 16}), IBV_WC_SUCCESS);
  };
  send(1);
  ASSERT_EQ(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, after.data(), kPage, 0), 0);
  send(2);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(self.next().status, IBV_WC_SUCCESS);
  EXPECT_TRUE(holds(before.part(0, 16), 1));
  EXPECT_TRUE(holds(after.part(0, 16), 2));
}

TEST(Deregistration, AWaitingRequestNoLongerUsesItsLocalBuffer) {
  for (const auto op : {IBV_WR_RDMA_READ, kWrite}) {
    Endpoint target;
    Endpoint self;
    join(target, self);
    fill(target.buffer.all(), 1);
    join(target, self, target.add_qp(), self.add_qp());
    self.post({.id = 1, .length = 0});
    self.post({.op = op, .id = 2});
    self.mr.reset();
    // On the wire this comes behind the packets that had left before.
    ASSERT_EQ(self.execute({.op = kWrite, .length = 0, .qp = 1}), IBV_WC_SUCCESS);
    target.receive({});
    EXPECT_EQ(self.next(), done(1));
    EXPECT_EQ(self.next(), failed(2, IBV_WC_LOC_PROT_ERR));
    EXPECT_TRUE(holds(self.buffer.all(), 0));
    EXPECT_TRUE(holds(target.buffer.all(), 1));
  }
}

}  // namespace
}  // namespace hv::test
