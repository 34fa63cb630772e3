// The contract of --memory=share, and of the buffers that the device allocates.
#include <gtest/gtest.h>
#include <malloc.h>
#include <sys/resource.h>

#include "mapped/buffers.hpp"
#include "mapped/shared_pages.hpp"
#include "support/peer.hpp"

namespace hv::test {
namespace {

bool is_shared(const void* block) { return mapping_at(block).permissions == "rw-s"; }

using Block = std::unique_ptr<void, decltype(&free)>;
Block aligned(size_t alignment, size_t size) { return {memalign(alignment, size), free}; }
Bytes bytes_of(const Block& block, size_t size) {
  return {static_cast<uint8_t*>(block.get()), size};
}

class Share : public testing::Test {
  void SetUp() override {
    if (!kCanShare) GTEST_SKIP() << "a sanitizer's allocator stands before the library";
    setenv("HOSTVERBS_MEMORY", "share", 1);
  }
};

TEST_F(Share, CoversPageAlignedAllocationsAfterTheDeviceIsOpened) {
  EXPECT_FALSE(is_shared(aligned(kPage, kPage).get()));
  const auto context = open_device();
  EXPECT_FALSE(is_shared(aligned(kPage / 2, kPage).get()));
  EXPECT_FALSE(is_shared(Block(malloc(1 << 20), free).get()));
  const Block rounded(pvalloc(1), free);
  EXPECT_TRUE(is_shared(rounded.get()));
  EXPECT_EQ(malloc_usable_size(rounded.get()), kPage);
  for (const size_t alignment : {size_t{kPage}, size_t{4} << 20}) {
    for (const size_t size : {0, 1, 5000, 1 << 24}) {
      const Block block = aligned(alignment, size);
      EXPECT_TRUE(is_shared(block.get()));
      EXPECT_EQ(address_of(block.get()) % alignment, 0U);
      EXPECT_GE(malloc_usable_size(block.get()), size);
    }
  }
}

TEST(OtherModes, ShareNoAllocation) {
  for (const char* mode : {"map", "copy"}) {
    setenv("HOSTVERBS_MEMORY", mode, 1);
    const auto context = open_device();
    EXPECT_FALSE(is_shared(aligned(kPage, kPage).get()));
  }
}

TEST_F(Share, RefusesWhatTheAllocatorWould) {
  const auto context = open_device();
  void* block = nullptr;
  EXPECT_EQ(posix_memalign(&block, 3 * kPage, kPage), EINVAL);
  EXPECT_EQ(posix_memalign(&block, kPage, SIZE_MAX / 2), ENOMEM);
  EXPECT_EQ(block, nullptr);
}

TEST_F(Share, FallsBackWhenTheArenaCannotBeMade) {
  const auto context = open_device();
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
  const rlimit none{0, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &none), 0);
  const Block block = aligned(kPage, kPage);
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
  ASSERT_NE(block, nullptr);
  EXPECT_FALSE(is_shared(block.get()));
  EXPECT_TRUE(is_shared(aligned(kPage, kPage).get()));
}

TEST_F(Share, BlocksOutliveTheDeviceAndCanBeReallocated) {
  auto context = open_device();
  Block block = aligned(kPage, kPage);
  fill(bytes_of(block, kPage), 1);
  context.reset();
  EXPECT_TRUE(is_shared(block.get()));
  block.reset(realloc(block.release(), 5 * kPage));
  EXPECT_TRUE(holds(bytes_of(block, kPage), 1));
}

TEST_F(Share, FreedPagesGoBackToTheSystem) {
  const auto context = open_device();
  Block block = aligned(kPage, 64 * kPage);
  const Bytes bytes = bytes_of(block, 64 * kPage);
  fill(bytes, 1);
  block.reset();
  std::array<unsigned char, 64> resident{};
  ASSERT_EQ(mincore(bytes.data(), bytes.size(), resident.data()), 0);
  EXPECT_EQ(std::ranges::count(resident, 0), 64);
}

TEST_F(Share, ACoreDumpHasTheBlocksAndNotTheUnusedArena) {
  const auto context = open_device();
  const Block block = aligned(kPage, kPage);
  EXPECT_FALSE(has_flag(address_of(block.get()), "dd"));
  EXPECT_TRUE(has_flag(mapping_at(block.get()).end, "dd"));
}

TEST_F(Share, AChildLacksTheBlocksButMayFreeThemAndAllocate) {
  const auto context = open_device();
  const Block block = aligned(kPage, kPage);
  fill(bytes_of(block, kPage), 1);
  const FileName arena(mapping_at(block.get()));
  Process().call([arena, parents = block.get()] {
    EXPECT_EQ(arena.mappings_in(getpid()), 0U);
    EXPECT_EQ(arena.descriptors_in(getpid()), 0U);
    free(parents);
    EXPECT_FALSE(is_shared(aligned(kPage, kPage).get()));
    const auto own_context = open_device();
    const Block own = aligned(kPage, kPage);
    EXPECT_TRUE(is_shared(own.get()));
    fill(bytes_of(own, kPage), 2);
  });
  EXPECT_TRUE(holds(bytes_of(block, kPage), 1));
}

TEST_F(Share, MlockallLocksTheBlocksAndNotTheUnusedArena) {
  const auto context = open_device();
  const Block block = aligned(kPage, kPage);
  if (mlockall(MCL_CURRENT) != 0) GTEST_SKIP() << "RLIMIT_MEMLOCK is too low";
  EXPECT_TRUE(has_flag(address_of(block.get()), "lo"));
  EXPECT_FALSE(has_flag(mapping_at(block.get()).end, "lo"));
}

// `allocate` returns a page, and the function that frees it.
template <class Allocate>
void expect_no_write_into_a_successor(Allocate allocate) {
  auto [peer, self] = Pair();
  auto [first, free_first] = allocate(self);
  auto mr = register_memory(self.pd, first);
  peer([region = *mr](Endpoint& e) { e.aim_at(region); });
  peer.fill(0, kPage, 1);
  ASSERT_EQ(peer.execute({.op = kWrite, .length = kPage}), IBV_WC_SUCCESS);
  free_first();
  auto [second, free_second] = allocate(self);
  fill(second, 2);
  peer.execute({.op = kWrite, .length = kPage});
  EXPECT_TRUE(holds(second, 2));
  mr.reset();
  auto [third, free_third] = allocate(self);
  EXPECT_EQ(third.data(), first.data());
  free_second();
  free_third();
}

TEST_F(Share, AWriteToAFreedBlockNeverReachesALaterOne) {
  expect_no_write_into_a_successor([](Endpoint&) {
    auto* block = static_cast<uint8_t*>(valloc(kPage));
    return std::pair(Bytes(block, kPage), [block] { free(block); });
  });
}

TEST(DeviceBuffers, AWriteToAFreedOneNeverReachesALaterOne) {
  for (const char* mode : {"map", "copy"}) {
    Process().call([mode] {
      setenv("HOSTVERBS_MEMORY", mode, 1);
      expect_no_write_into_a_successor([](Endpoint& e) {
        ibv_buf* handle = nullptr;
        auto* block = static_cast<uint8_t*>(ibv_alloc_buf(e.pd, kPage, &handle));
        return std::pair(Bytes(block, kPage), [handle] { ibv_free_buf(handle); });
      });
    });
  }
}

TEST(DeviceBuffers, AChildIsRefusedItsParentsDeviceMemoryAndMayAllocateItsOwn) {
  const auto context = open_device();
  static ibv_alloc_dm_attr wanted{.length = 64};
  const auto parents = own(ibv_alloc_dm(context, &wanted));
  Process().call([inherited = context.get(), dm = parents.get()] {
    uint64_t word = 7;
    EXPECT_EQ(ibv_memcpy_to_dm(dm, 0, &word, sizeof word), EINVAL);
    const auto childs = own(ibv_alloc_dm(inherited, &wanted));
    EXPECT_EQ(ibv_memcpy_from_dm(&word, childs, 0, sizeof word), 0);
    EXPECT_EQ(word, 0U);
  });
}

}  // namespace
}  // namespace hv::test
