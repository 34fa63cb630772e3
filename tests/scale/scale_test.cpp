// Many QPs, regions and processes under Linux's default limits, and what they cost in memory.
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <deque>

#include "scale/usage.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

constexpr size_t kQps = 10'000;
constexpr size_t kRegions = 100'000;
constexpr size_t kProcesses = 64;
constexpr size_t kDefaultMappings = 65'530;

class Scale : public testing::Test {
  Limit descriptors_{RLIMIT_NOFILE, 1024};
};

TEST_F(Scale, TenThousandQpsCarryAMessageEach) {
  const Shared<std::array<std::array<Card, kQps>, 2>> shared;
  auto* cards = shared.get();
  const auto make = [cards](Endpoint& end, size_t side) {
    while (end.links.size() < kQps) end.add_qp();
    for (size_t qp = 0; qp < kQps; ++qp) (*cards)[side][qp] = end.card(qp);
  };
  const auto connect = [cards](Endpoint& end, size_t side) {
    for (size_t qp = 0; qp < kQps; ++qp) {
      end.connect((*cards)[1 - side][qp], qp);
      end.receive({.id = qp, .qp = qp});
    }
  };
  const Options options{.cq_size = kQps};
  Peer peer(options);
  Endpoint self(options);
  peer([=](Endpoint& end) { make(end, 0); });
  make(self, 1);
  peer([=](Endpoint& end) { connect(end, 0); });
  connect(self, 1);

  for (size_t qp = 0; qp < kQps; ++qp) self.post({.id = qp, .qp = qp});
  const auto each_once = [](Endpoint& end) {
    std::set<uint64_t> ids;
    for (size_t i = 0; i < kQps; ++i) {
      const ibv_wc wc = end.next();
      if (wc.status != IBV_WC_SUCCESS || wc.qp_num != end.qp(wc.wr_id)->qp_num) return false;
      ids.insert(wc.wr_id);
    }
    return ids.size() == kQps;
  };
  EXPECT_TRUE(each_once(self));
  EXPECT_TRUE(peer(each_once));
  EXPECT_LT(mappings_of(getpid()).size(), 1000U);
}

// Each has a whole page, and none adjoins another, which takes the most mappings.
TEST_F(Scale, AHundredThousandRegionsCanBeReached) {
  static const size_t kStride = size_t{2} * kPage;
  constexpr size_t kSampled = 11;
  const Shared<std::array<uint32_t, kRegions>> keys;
  auto [peer, self] = Pair();
  const Buffer pages(kRegions * kStride);
  std::vector<Owned<ibv_mr>> regions;
  for (size_t i = 0; i < kRegions; ++i) {
    regions.push_back(register_memory(self.pd, pages.part(i * kStride, kPage)));
    (*keys.get())[i] = regions.back()->rkey;
  }
  peer([keys = keys.get(), first = address_of(pages.data())](Endpoint& end) {
    end.links[0].remote.address = first;
    for (size_t i = 0; i < kRegions; i += kSampled) {
      end.buffer.word(0) = i + 1;
      ASSERT_EQ(end.execute({.op = kWrite, .remote_offset = i * kStride, .rkey = (*keys)[i]}),
                IBV_WC_SUCCESS);
    }
  });
  for (const pid_t pid : {getpid(), peer.pid()}) {
    EXPECT_LT(mappings_of(pid).size(), kDefaultMappings / 2);
  }
  regions.clear();
  for (size_t i = 0; i < kRegions; i += kSampled) ASSERT_EQ(pages.word(i * kStride), i + 1);
  EXPECT_LT(mappings_of(getpid()).size(), 1000U);
}

TEST_F(Scale, SixtyFourProcessesEachSendToAllTheOthers) {
  const Shared<std::array<std::array<Card, kProcesses>, kProcesses>> shared;
  auto* cards = shared.get();
  std::deque<Peer> peers;
  for (size_t i = 0; i < kProcesses; ++i) peers.emplace_back(Options{.recv_cq_size = 256});
  const auto in_all = [&](auto step) {
    for (size_t i = 0; i < kProcesses; ++i) peers[i].launch([=](Endpoint& end) { step(end, i); });
    for (Peer& peer : peers) peer.result();
  };
  in_all([cards](Endpoint& end, size_t self) {
    while (end.links.size() < kProcesses) end.add_qp();
    for (size_t other = 0; other < kProcesses; ++other) (*cards)[self][other] = end.card(other);
  });
  in_all([cards](Endpoint& end, size_t self) {
    for (size_t other = 0; other < kProcesses; ++other) {
      end.connect((*cards)[other][self], other);
      end.receive({.id = other, .length = 8, .offset = 8 * (1 + other), .qp = other});
    }
  });
  in_all([](Endpoint& end, size_t self) {
    end.buffer.word(0) = self + 1;
    for (size_t other = 0; other < kProcesses; ++other) end.post({.qp = other});
    for (size_t i = 0; i < kProcesses; ++i) {
      ASSERT_EQ(end.next(), done(0));
      const ibv_wc wc = end.next_receive();
      ASSERT_EQ(wc.status, IBV_WC_SUCCESS);
      EXPECT_EQ(end.buffer.word(8 * (1 + wc.wr_id)), wc.wr_id + 1);
    }
  });
}

class Cost : public testing::Test {
 protected:
  // A huge page would count as used before it is.
  void SetUp() override { require_zero(prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0), "prctl"); }

  // Expects `count` calls of `make` to take at most 12 times the memory of a tenth of them, and
  // returns what one takes.
  uint64_t bytes_each(size_t count, auto make) {
    const uint64_t before = gauge_.bytes();
    for (size_t i = 0; i < count / 10; ++i) make(i);
    const uint64_t tenth = gauge_.bytes() - before;
    for (size_t i = count / 10; i < count; ++i) make(i);
    const uint64_t all = gauge_.bytes() - before;
    EXPECT_LE(all, 12 * tenth);
    return all / count;
  }

  void expect_nothing_committed() {
    const Buffer huge(size_t{8} << 30);
    const uint64_t before = gauge_.bytes();
    auto region = register_memory(self_.pd, huge.all());
    EXPECT_LT(gauge_.bytes(), before + (1 << 20));
    region.reset();
    EXPECT_LT(gauge_.bytes(), before + (1 << 20));
  }

  Endpoint self_;
  MemoryGauge gauge_{getpid()};
};

TEST_F(Cost, AnIdleQpOfDepthSixteenTakesAtMost8KiB) {
  self_.links.reserve(1 + kQps);
  const auto make = [&](size_t) {
    ibv_qp_init_attr initial = self_.qp_init_attributes();
    initial.cap = {16, 16, 1, 1};
    self_.links.push_back({.qp = own(ibv_create_qp(self_.pd, &initial))});
    const size_t index = self_.links.size() - 1;
    self_.connect(self_.card(index), index);
  };
  EXPECT_LE(bytes_each(kQps, make), 8192U);
}

TEST_F(Cost, OfRegionsGrowsWithTheirNumber) {
  const Buffer bytes(kRegions * 64);
  std::vector<Owned<ibv_mr>> regions(kRegions);
  const auto make = [&](size_t i) {
    regions[i] = register_memory(self_.pd, bytes.part(i * 64, 32));
  };
  EXPECT_LE(bytes_each(kRegions, make), 1024U);
}

TEST_F(Cost, UntouchedMemoryIsNotCommitted) { expect_nothing_committed(); }

TEST_F(Cost, UntouchedMemoryIsNotCommittedBesideAnotherThread) {
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) std::this_thread::sleep_for(kGlance);
  });
  expect_nothing_committed();
}

// A slow machine takes fewer readings, which can only hide a fault.
TEST(Peak, TouchedMemoryNeverNeedsTwiceItsSize) {
  constexpr size_t kSize = 128 << 20;
  const Shared<std::atomic<bool>> finished;
  for (const bool threaded : {false, true}) {
    Peer peer;
    const MemoryGauge gauge(peer.pid());
    const uint64_t before = gauge.bytes();
    *finished.get() = false;
    peer.launch([threaded, finished = finished.get()](Endpoint& end) {
      if (threaded) std::thread(pause).detach();
      const Buffer touched(kSize);
      for (size_t at = 0; at < kSize; at += kPage) touched.word(at) = at;
      register_memory(end.pd, touched.all());
      EXPECT_EQ(touched.word(kSize - kPage), kSize - kPage);
      *finished = true;
    });
    uint64_t most = 0;
    EXPECT_TRUE(eventually([&] {
      most = std::max(most, gauge.bytes());
      return finished->load();
    }));
    peer.result();
    EXPECT_LT(most, before + kSize + kSize / 2) << (threaded ? "with a thread" : "alone");
  }
}

}  // namespace
}  // namespace hv::test
