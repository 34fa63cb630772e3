// Requests for shareable memory are the requester's own loads and stores. An atomic shows it: on
// any other way it would wait for a stopped target.
#include <gtest/gtest.h>

#include <csignal>

#include "mapped/buffers.hpp"
#include "mapped/shared_pages.hpp"
#include "support/peer.hpp"
#include "support/wait.hpp"

namespace hv::test {
namespace {

constexpr Request kAddFive{.op = IBV_WR_ATOMIC_FETCH_AND_ADD, .compare_add = 5};

class MappedWay : public testing::Test {
 protected:
  // An MR in the peer.
  struct Exposed {
    ibv_mr region;
    Owned<ibv_mr>* owner;
    const SharedPages* pages;
    FileName file;
  };

  explicit MappedWay(const char* mode = "map") : chosen_(setenv("HOSTVERBS_MEMORY", mode, 1)) {}

  Exposed expose(Kind kind) {
    const Exposed exposed = peer([kind](Endpoint& e) {
      const SharedPages& pages = *keep(std::make_unique<SharedPages>(kind));
      Owned<ibv_mr>& mr = keep(register_memory(e.pd, pages.all()));
      return Exposed{*mr, &mr, &pages, FileName(mapping_at(mr->addr))};
    });
    self.aim_at(exposed.region);
    return exposed;
  }

  // For a region of two pages, which start as zeros.
  void expect_mapped() {
    const Stopped stopped(peer);
    ASSERT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
    ASSERT_EQ(self.execute({.op = IBV_WR_ATOMIC_CMP_AND_SWP, .compare_add = 5, .swap = 9}),
              IBV_WC_SUCCESS);
    EXPECT_EQ(self.buffer.word(0), 5U);
    fill(self.buffer.part(kPage, kPage), 1);
    ASSERT_EQ(
        self.execute({.op = kWrite, .length = kPage, .offset = kPage, .remote_offset = kPage}),
        IBV_WC_SUCCESS);
    ASSERT_EQ(self.execute({.op = IBV_WR_RDMA_READ, .length = 2 * kPage, .offset = 2 * kPage}),
              IBV_WC_SUCCESS);
    EXPECT_EQ(self.buffer.word(2 * kPage), 9U);
    EXPECT_TRUE(holds(self.buffer.part(3 * kPage, kPage), 1));
  }

  void expect_in_the_peer(const ibv_mr& region) {
    peer.call([bytes = static_cast<uint8_t*>(region.addr)] {
      EXPECT_EQ(*reinterpret_cast<uint64_t*>(bytes), 9U);
      EXPECT_TRUE(holds({bytes + kPage, kPage}, 1));
    });
  }

 private:
  int chosen_;  // Sets the mode before either process opens the device.
  Pair pair_;

 protected:
  Peer& peer = pair_.peer;
  Endpoint& self = pair_.self;

  // The first request waits for the peer's greeting, which a stopped peer would not give.
  void SetUp() override { ASSERT_EQ(self.execute(kSmallWrite), IBV_WC_SUCCESS); }
};

class MappedKind : public MappedWay, public testing::WithParamInterface<Kind> {
  void SetUp() override {
    if (!can_export(GetParam())) GTEST_SKIP() << "needs huge pages or CAP_CHECKPOINT_RESTORE";
    MappedWay::SetUp();
  }
};
INSTANTIATE_TEST_SUITE_P(Mapped, MappedKind, testing::ValuesIn(kKinds),
                         [](const auto& kind) { return name_of(kind.param); });

TEST_P(MappedKind, IsReachedWhileItsOwnerIsStopped) {
  const Exposed exposed = expose(GetParam());
  expect_mapped();
  expect_in_the_peer(exposed.region);
}

TEST_P(MappedKind, LeavesNoMappingOrDescriptorAfterDeregistration) {
  const Exposed exposed = expose(GetParam());
  ASSERT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
  EXPECT_EQ(exposed.file.mappings_in(getpid()), 1U);
  const size_t programs = peer.call([=] {
    exposed.owner->reset();
    return exposed.pages->fd() >= 0;
  });
  EXPECT_EQ(exposed.file.descriptors_in(peer.pid()), programs);
  EXPECT_EQ(exposed.file.descriptors_in(getpid()), 0U);
  EXPECT_TRUE(eventually([&] { return exposed.file.mappings_in(getpid()) == 0; }));
  EXPECT_EQ(self.execute(kAddFive), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(MappedWay, AKilledOwnersPagesAreUnmapped) {
  const Exposed exposed = expose(Kind::kMemfd);
  ASSERT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
  ASSERT_EQ(exposed.file.mappings_in(getpid()), 1U);
  peer.kill();
  EXPECT_NE(self.execute(kAddFive), IBV_WC_SUCCESS);
  self.links.clear();
  EXPECT_TRUE(eventually([&] { return exposed.file.mappings_in(getpid()) == 0; }));
}

TEST_F(MappedWay, ReachesABufferThatTheDeviceAllocates) {
  const ibv_mr region = peer([](Endpoint& e) {
    ibv_buf* handle = nullptr;
    auto* bytes = static_cast<uint8_t*>(ibv_alloc_buf(e.pd, 2 * kPage, &handle));
    keep_alive({handle, ibv_free_buf});
    fill({bytes, 2 * kPage}, 0);
    return *keep(register_memory(e.pd, {bytes, 2 * kPage}));
  });
  self.aim_at(region);
  expect_mapped();
  expect_in_the_peer(region);
}

TEST_F(MappedWay, ReachesDeviceMemory) {
  ibv_mr region = peer([](Endpoint& e) {
    ibv_alloc_dm_attr wanted{.length = 2 * kPage};
    ibv_dm* dm = keep(own(ibv_alloc_dm(e.context, &wanted)));
    return *keep(own(ibv_reg_dm_mr(e.pd, dm, 0, 2 * kPage, kFullAccess | IBV_ACCESS_ZERO_BASED)));
  });
  region.addr = nullptr;
  self.aim_at(region);
  expect_mapped();
}

TEST_F(MappedWay, MemoryThatCannotBeMappedIsReachedAnotherWay) {
  peer.call(drop_capabilities);
  const Exposed exposed = expose(Kind::kAnonymous);
  EXPECT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
  EXPECT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
  EXPECT_EQ(self.buffer.word(0), 5U);
  EXPECT_EQ(exposed.file.mappings_in(getpid()), 0U);
}

class Truncation : public MappedWay, public testing::WithParamInterface<ibv_wr_opcode> {
 protected:
  // `warm` runs once the file is mapped, and its requests take the fast path.
  void expect_an_error_and_no_death(void (*warm)() = [] {}) {
    const Exposed exposed = expose(Kind::kUnlinkedFile);
    const Request request{.op = GetParam(), .remote_offset = kPage};
    for (int i = 0; i < 3; ++i) ASSERT_EQ(self.execute(request), IBV_WC_SUCCESS);
    ASSERT_EQ(exposed.file.mappings_in(getpid()), 1U);
    warm();
    ASSERT_EQ(peer.call([=] { return ftruncate(exposed.pages->fd(), kPage); }), 0);
    EXPECT_NE(self.execute(request), IBV_WC_SUCCESS);
    peer.finish();
  }

  static void block_all_signals() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
  }
};
INSTANTIATE_TEST_SUITE_P(Mapped, Truncation,
                         testing::Values(kWrite, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD));

TEST_P(Truncation, FailsTheRequestAndKillsNobody) { expect_an_error_and_no_death(); }

TEST_P(Truncation, SparesARequesterThatBlocksAllSignals) {
  block_all_signals();
  expect_an_error_and_no_death();
}

TEST_P(Truncation, SparesARequesterThatBlocksThemLater) {
  expect_an_error_and_no_death(block_all_signals);
}

TEST_P(Truncation, SparesARequesterThatRestoresTheDefaultAction) {
  expect_an_error_and_no_death([] { signal(SIGBUS, SIG_DFL); });
}

TEST_P(Truncation, IsHiddenFromAHandlerThatIsInstalledLater) {
  static volatile sig_atomic_t signals = 0;
  static constexpr auto kCount = +[](int) { signals = signals + 1; };
  expect_an_error_and_no_death([] {
    struct sigaction action {};
    action.sa_handler = kCount;
    ASSERT_EQ(sigaction(SIGBUS, &action, nullptr), 0);
  });
  EXPECT_EQ(signals, 0);
  raise(SIGBUS);
  EXPECT_EQ(signals, 1);
  EXPECT_EQ(signal(SIGBUS, SIG_DFL), kCount);
}

class MappedUnderShare : public MappedWay {
 protected:
  MappedUnderShare() : MappedWay("share") {}
};

TEST_F(MappedUnderShare, ReachesAPageAlignedAllocation) {
  if (!kCanShare) GTEST_SKIP() << "a sanitizer's allocator stands before the library";
  const ibv_mr region = peer([](Endpoint& e) {
    auto* bytes = static_cast<uint8_t*>(aligned_alloc(kPage, 2 * kPage));
    keep_alive({bytes, free});
    fill({bytes, 2 * kPage}, 0);
    return *keep(register_memory(e.pd, {bytes, 2 * kPage}));
  });
  self.aim_at(region);
  expect_mapped();
  expect_in_the_peer(region);
}

class MappedUnderCopy : public MappedWay {
 protected:
  MappedUnderCopy() : MappedWay("copy") {}
};

TEST_F(MappedUnderCopy, MapsNothing) {
  const Exposed exposed = expose(Kind::kMemfd);
  EXPECT_EQ(self.execute(kAddFive), IBV_WC_SUCCESS);
  EXPECT_EQ(exposed.file.mappings_in(getpid()), 0U);
}

}  // namespace
}  // namespace hv::test
