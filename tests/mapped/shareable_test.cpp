// The arena of shareable allocations, below the wrappers.
#include "mr/shareable.hpp"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <map>
#include <random>
#include <thread>

#include "mapped/shared_pages.hpp"
#include "os/memory_lock.hpp"
#include "support/process.hpp"

namespace hv::test {
namespace {

namespace shareable = mr::shareable;

Bytes allocate(size_t size, size_t alignment = kPage) {
  void* block = shareable::allocate(size, alignment);
  require(block != nullptr, "allocating");
  return {static_cast<uint8_t*>(block), size};
}

shareable::Pin pin(const void* start, size_t size) {
  return shareable::Pin({address_of(start), address_of(start) + size});
}

bool resident(const void* page) {
  unsigned char state = 0;
  require_zero(mincore(const_cast<void*>(page), 1, &state), "mincore");
  return state & 1;
}

TEST(Arena, BlocksAreAlignedAndDisjointAndTheirAddressesAreReused) {
  const auto churn = [](uint32_t seed) {
    std::mt19937 random(seed);
    std::array<Bytes, 16> blocks{};
    for (int round = 0; round < 1000; ++round) {
      const uint32_t slot = static_cast<uint32_t>(random() % blocks.size());
      const uint32_t pattern = seed * 100 + slot;
      Bytes& block = blocks[slot];
      if (!block.empty()) {
        ASSERT_TRUE(holds(block, pattern));
        shareable::release(block.data());
      }
      const size_t alignment = size_t{kPage} << random() % 5;
      block = allocate(1 + random() % (4 * kPage), alignment);
      ASSERT_EQ(address_of(block.data()) % alignment, 0U);
      ASSERT_EQ(shareable::size_of(block.data()), os::page_ceiling(block.size()));
      ASSERT_TRUE(shareable::owns(&block.back()));
      fill(block, pattern);
    }
    for (const Bytes block : blocks) shareable::release(block.data());
  };
  std::thread other(churn, 1);
  churn(2);
  other.join();
  // All that was freed has been joined.
  const size_t used = shareable::bounds.size;
  EXPECT_LT(used, 2048 * kPage);
  shareable::release(allocate(used).data());
  EXPECT_EQ(shareable::bounds.size, used);
}

TEST(Arena, OwnsNothingElse) {
  const auto heap = std::make_unique<int>();
  EXPECT_FALSE(shareable::owns(heap.get()));
  allocate(1);
  EXPECT_FALSE(shareable::owns(heap.get()));
  EXPECT_FALSE(shareable::owns(&heap));
  EXPECT_FALSE(shareable::owns(nullptr));
}

TEST(Arena, FreedPagesGoBackToTheSystemEvenIfLockedOrProtected) {
  const Bytes block = allocate(2 * kPage);
  fill(block, 1);
  ASSERT_EQ(mlock(block.data(), kPage), 0);
  ASSERT_EQ(mprotect(block.data() + kPage, kPage, PROT_NONE), 0);
  errno = EDOM;
  shareable::release(block.data());
  EXPECT_EQ(errno, EDOM);
  EXPECT_FALSE(resident(block.data()));
  EXPECT_FALSE(resident(block.data() + kPage));
  EXPECT_TRUE(holds(block, 0));
}

TEST(Arena, FreeingSparesAFileThatTheProgramMappedOverTheBlock) {
  const SharedPages file(Kind::kMemfd, kPage);
  fill(file.all(), 1);
  const Bytes block = allocate(kPage);
  const Mapping before = mapping_at(block.data());
  ASSERT_EQ(mmap(block.data(), kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.fd(), 0),
            block.data());
  shareable::release(block.data());
  ASSERT_EQ(allocate(kPage).data(), block.data());
  fill(block, 2);
  EXPECT_TRUE(holds(file.all(), 1));
  EXPECT_EQ(mapping_at(block.data()).end, before.end) << "the arena's mapping stays split";
}

TEST(Arena, SparesAFileThatHasTakenItsDescriptorsNumber) {
  const SharedPages file(Kind::kMemfd, kPage);
  fill(file.all(), 1);
  const int number = dup(file.fd());
  close(number);
  const Bytes block = allocate(kPage);
  ASSERT_EQ(dup2(file.fd(), number), number);
  shareable::release(block.data());
  EXPECT_TRUE(holds(file.all(), 1));
  EXPECT_EQ(shareable::allocate(kPage, kPage), nullptr);
}

TEST(Arena, AChildsMlockallLeavesOutTheReservedAddresses) {
  const Bytes block = allocate(kPage);
  const uint64_t unused = mapping_at(block.data()).end;
  Process child;
  if (child.call([] { return os::lock_all_but_ours(MCL_CURRENT | MCL_ONFAULT, mlockall); }) != 0) {
    GTEST_SKIP() << "RLIMIT_MEMLOCK is too low";
  }
  child.call([block, unused] {
    EXPECT_FALSE(has_flag(address_of(block.data()), "lo"));
    EXPECT_FALSE(has_flag(unused, "lo"));
  });
}

TEST(Arena, APinnedBlockIsNotReusedUntilItsLastPinGoes) {
  const Bytes block = allocate(2 * kPage);
  fill(block, 1);
  shareable::Pin head = pin(block.data(), 1);
  shareable::Pin tail = pin(&block.back(), 1);
  shareable::release(block.data());
  head = {};
  EXPECT_NE(allocate(2 * kPage).data(), block.data());
  EXPECT_TRUE(holds(block, 1));
  tail = {};
  EXPECT_FALSE(resident(block.data()));
  EXPECT_EQ(allocate(2 * kPage).data(), block.data());
}

TEST(Arena, APinOverFreePagesDoesNotUndoAnother) {
  const Bytes first = allocate(kPage);
  shareable::Pin wide = pin(first.data(), 2 * kPage);
  const Bytes second = allocate(kPage);
  ASSERT_EQ(second.data(), first.data() + kPage);
  const shareable::Pin narrow = pin(second.data(), kPage);
  shareable::release(second.data());
  wide = {};
  EXPECT_NE(allocate(kPage).data(), second.data());
}

TEST(Arena, AChildLacksItsParentsBlocksAndHasItsOwn) {
  const Bytes block = allocate(kPage);
  fill(block, 1);
  Process child;
  child.call([block] {
    EXPECT_EQ(mapping_at(block.data()).permissions, "---p");
    EXPECT_TRUE(shareable::owns(block.data()));
    EXPECT_EQ(shareable::size_of(block.data()), 0U);
    shareable::release(block.data());
    const Bytes own = allocate(kPage);
    EXPECT_NE(own.data(), block.data());
    fill(own, 2);
    Process().call([own] {
      shareable::release(own.data());
      fill(allocate(kPage), 3);
    });
    EXPECT_TRUE(holds(own, 2));
  });
  EXPECT_TRUE(holds(block, 1));
  EXPECT_TRUE(holds(allocate(4 << 20), 0));
}

TEST(Arena, AChildKeepsOtherMappingsOutWhenItInheritsABlock) {
  const Bytes absent = allocate(kPage);
  const Bytes inherited = allocate(kPage);
  fill(inherited, 1);
  ASSERT_EQ(madvise(inherited.data(), kPage, MADV_DOFORK), 0);
  Process().call([=] {
    EXPECT_TRUE(holds(inherited, 1));
    EXPECT_EQ(mapping_at(absent.data()).permissions, "---p");
    EXPECT_EQ(mapping_at(inherited.data() + kPage).permissions, "---p");
  });
}

TEST(Arena, DeclinesWhatItCannotServe) {
  EXPECT_EQ(shareable::allocate(SIZE_MAX, kPage), nullptr);
  EXPECT_EQ(shareable::allocate(1, size_t{1} << 63), nullptr);
  Process().call([] {
    const rlimit no_files{};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &no_files), 0);
    const shareable::Pages pages = shareable::allocate_pages(1);
    EXPECT_FALSE(shareable::owns(pages.get()));
    EXPECT_EQ(address_of(pages.get()) % kPage, 0U);
  });
}

}  // namespace
}  // namespace hv::test
