// The bookkeeping of registered memory, and what it needs of the system layer.
#include <algorithm>
#include <bitset>
#include <deque>
#include <list>
#include <numeric>
#include <set>
#include <thread>

#include "base/number_pool.hpp"
#include "mr/copy.hpp"
#include "mr/keys.hpp"
#include "mr/range_index.hpp"
#include "mr/range_set.hpp"
#include "mr/regions.hpp"
#include "os/maps.hpp"
#include "os/segment.hpp"
#include "property.hpp"

namespace hv::test {
namespace {

using os::Range;

TEST(CopyInOrder, CopiesJustTheBytesAtAnyAlignment) {
  check_property([](Choices& choices) {
    alignas(8) std::array<uint8_t, 64> from{};
    std::iota(from.begin(), from.end(), 1);
    while (choices.left()) {
      const uint8_t* source = from.data() + choices.below(8);
      const uint32_t offset = choices.below(16);
      const uint32_t length = choices.below(40);
      alignas(8) std::array<uint8_t, 64> to{};
      std::array<uint8_t, 64> expected{};
      std::copy_n(source, length, expected.data() + offset);
      mr::copy_in_order(reinterpret_cast<std::byte*>(to.data() + offset),
                        reinterpret_cast<const std::byte*>(source), length);
      require(to == expected);
    }
  });
}

// A table whose last entry in use is one live region.
class OneRegion {
 public:
  static constexpr uint32_t kIndex = 5;
  static constexpr uint32_t kPd = 7;
  static constexpr uint64_t kAddress = 0x10000;
  static constexpr uint32_t kAccess = mr::KeyEntry::kLive | IBV_ACCESS_REMOTE_READ;

  OneRegion(uint64_t iova, uint64_t length) {
    keys.factor = 3;
    keys.inverse = 0xaaaaab;
    keys.addend = 0xfffffa;  // The scrambled index wraps.
    keys.used = kIndex + 1;
    entry.lkey = keys.key(kIndex, 1);
    entry.rkey = keys.key(kIndex, 2);
    entry.pd = kPd;
    entry.iova = iova;
    entry.address = kAddress;
    entry.length = length;
    entry.access = kAccess;
  }

  Reason resolve(uint32_t key, mr::Use use, uint64_t iova = 0, uint64_t length = 1) {
    return keys.resolve(key, use, iova, length, extent).reason;
  }

  os::Mapping table = os::Mapping::zeroed(sizeof(mr::KeyTable));
  mr::KeyTable& keys = *reinterpret_cast<mr::KeyTable*>(table.data());
  mr::KeyEntry& entry = keys.entries[kIndex];
  mr::Extent extent{};
};

constexpr mr::Use kRead{true, OneRegion::kPd, OneRegion::kAccess};

TEST(KeyTable, ResolvesOnlyBytesInsideTheRegion) {
  check_property([](Choices& choices) {
    // Near the places where sums wrap.
    const auto number = [&] {
      constexpr std::array<uint64_t, 4> kEdges{0, 8, uint64_t{1} << 32, uint64_t{1} << 63};
      const uint64_t edge = kEdges[choices.below(kEdges.size())];
      return edge + choices.below(9) - 4;
    };
    const uint64_t first = number();
    const uint64_t size = std::min(number(), ~first);
    OneRegion region(first, size);
    while (choices.left()) {
      const uint64_t iova = number() + (choices.one_in(2) ? first : 0);
      const uint64_t length = number();
      const bool inside = iova >= first && __uint128_t{iova} + length <= first + size;
      const Reason reason = region.resolve(region.entry.rkey, kRead, iova, length);
      require(reason == (inside ? Reason::kNone : Reason::kOutOfRange));
      if (inside) require_equal(region.extent.address, OneRegion::kAddress + (iova - first));
    }
  });
}

TEST(KeyTable, SaysWhyAKeyDoesNotServe) {
  OneRegion region(0, 1);
  const uint32_t rkey = region.entry.rkey;
  const uint32_t lkey = region.entry.lkey;
  EXPECT_EQ(region.resolve(rkey, kRead), Reason::kNone);
  EXPECT_EQ(region.resolve(lkey, kRead), Reason::kUnknownKey);
  EXPECT_EQ(region.resolve(rkey, {true, kRead.pd + 1, kRead.access}), Reason::kOtherPd);
  EXPECT_EQ(region.resolve(rkey, {true, kRead.pd, IBV_ACCESS_REMOTE_WRITE}), Reason::kRegionAccess);
  for (unsigned bit = 0; bit < 32; ++bit) {
    EXPECT_EQ(region.resolve(rkey ^ (1U << bit), kRead), Reason::kUnknownKey) << bit;
  }

  // Once deregistration has begun, only the owner's scattering gets through.
  region.entry.access &= ~mr::KeyEntry::kLive;
  EXPECT_EQ(region.resolve(rkey, kRead), Reason::kUnknownKey);
  EXPECT_EQ(region.resolve(lkey, {false, kRead.pd, 0}), Reason::kNone);

  // A damaged count does not lead past the table.
  region.keys.used = UINT32_MAX;
  EXPECT_EQ(region.keys.find(region.keys.key(mr::kMaxRegions, 0)), nullptr);
}

TEST(RangeSet, HoldsWhatWasAddedAndNotRemoved) {
  check_property([](Choices& choices) {
    constexpr uint32_t kAddresses = 32;
    mr::RangeSet set(std::pmr::new_delete_resource());
    std::bitset<kAddresses> model;
    while (choices.left()) {
      const Range range{choices.below(kAddresses), choices.below(kAddresses + 1)};
      const bool adds = choices.one_in(2);
      size_t held = 0;
      for (uintptr_t at = range.begin; at < range.end; ++at) {
        held += model[at];
        model[at] = adds;
      }
      require(set.overlaps(range) == (held > 0));
      require(range.empty() || set.covers(range) == (held == range.size()));
      adds ? set.add(range) : set.remove(range);
      Range hull;
      for (uintptr_t at = 0; at < kAddresses; ++at) {
        if (model[at]) hull = hull | Range{at, at + 1};
      }
      require(set.hull() == hull);
    }
  });
}

struct Indexed {
  Range range;
  uint32_t slot = 0;
};

struct SmallIndex {
  using Index = mr::RangeIndex<Indexed, 1024>;
  os::Mapping zeros = os::Mapping::zeroed(sizeof(Index));
  Index& index = *reinterpret_cast<Index*>(zeros.data());
};

TEST(RangeIndex, FindsEachOverlapOnceAtAnyScale) {
  check_property([](Choices& choices) {
    const SmallIndex small;
    std::list<Indexed> model;
    // Near the edges of granules of every size.
    const auto number = [&] {
      return (uintptr_t{1 + choices.below(8)} << 3 * choices.below(14)) + choices.below(3) - 1;
    };
    while (choices.left()) {
      const uintptr_t begin = number();
      const Range range{begin, begin + 1 + number()};
      std::multiset<const Indexed*> expected;
      std::multiset<const Indexed*> found;
      for (const Indexed& one : model) {
        if (!(one.range & range).empty()) expected.insert(&one);
      }
      small.index.any_of(range, [&](const Indexed& one) { return found.insert(&one), false; });
      require(found == expected && small.index.may_overlap(range) == !expected.empty());
      if (!model.empty() && choices.one_in(3)) {
        const auto gone = std::next(model.begin(), choices.below(model.size()));
        small.index.erase(gone->slot);
        model.erase(gone);
      } else {
        Indexed& added = model.emplace_back(Indexed{range});
        added.slot = small.index.insert(range, added);
      }
    }
  });
}

TEST(RangeIndex, NeverHidesARangeWhileItsNeighboursComeAndGo) {
  const SmallIndex small;
  Indexed item;
  constexpr Range kSteady{4096, 4100};
  small.index.insert(kSteady, item);
  std::atomic<bool> done = false;
  const std::jthread writer([&] {
    // One slot moves between the steady range's chain and another.
    for (uintptr_t i = 0; i < 200'000; ++i) {
      const uintptr_t begin = i % 2 ? 4200 : 1 << 20;
      small.index.erase(small.index.insert({begin, begin + 4}, item));
    }
    done = true;
  });
  while (!done) ASSERT_TRUE(small.index.may_overlap(kSteady));
}

// One MR of four pages. The tests report its events themselves, as the shim would.
class Events : public testing::Test, mr::Regions::Host {
 protected:
  using Change = mr::events::Change;
  static constexpr int kReadWrite = PROT_READ | PROT_WRITE;

  explicit Events(int kind = MAP_PRIVATE) {
    mr::events::hears_mappings = true;
    mr::events::hears_heap = true;
    const Range anywhere{0, 4 * os::page_size()};
    const uintptr_t start = os::raw::map(anywhere, kReadWrite, kind | MAP_ANONYMOUS);
    all = {start, start + anywhere.size()};
    register_all(IBV_ACCESS_LOCAL_WRITE);
  }
  ~Events() override { os::raw::unmap(all); }

  void register_all(uint32_t access) {
    const mr::Registration wanted{all, 0, 1, access};
    region.emplace(regions, wanted, regions.survey(wanted));
  }

  [[nodiscard]] Range page(size_t index) const {
    return {all.begin + index * os::page_size(), all.begin + (index + 1) * os::page_size()};
  }
  mr::Extent at(uintptr_t address) { return {address, keys.find(region->lkey())}; }
  bool irregular(size_t index) {
    return at(page(index).begin).cautions(1) & mr::KeyEntry::kIrregular;
  }

  static void protect(Range pages, int protection) {
    const Change change(Change::Kind::kProtect, pages, protection);
    change.protection_set(os::raw::protect(pages, protection) == 0, false);
  }

  // Across three pages, of which only the middle one is protected.
  void expect_access_to_a_closed_page() {
    protect(page(1), PROT_NONE);
    std::vector<std::byte> out(2 * os::page_size(), std::byte{7});
    std::vector<std::byte> in(out.size());
    const mr::Extent bytes = at(page(0).begin + 100);
    EXPECT_EQ(regions.memory.write(bytes, out.data(), out.size()), 0);
    EXPECT_EQ(regions.memory.read(bytes, in.data(), in.size()), 0);
    EXPECT_EQ(in, out);
    uint64_t before = 0;
    EXPECT_EQ(regions.memory.apply(at(page(1).begin), {IBV_WR_ATOMIC_FETCH_AND_ADD, 1}, before), 0);
    EXPECT_EQ(before, 0x0707070707070707U);
    EXPECT_EQ(os::Maps().next(page(1).begin)->protection, PROT_NONE);
    protect(page(1), kReadWrite);
    EXPECT_EQ(*static_cast<uint64_t*>(page(1).data()), before + 1);
  }

  int grace_periods = 0;
  std::function<void()> during_grace_period = [] {};
  Range all;
  os::Mapping tables = os::Mapping::zeroed(sizeof(mr::KeyTable) + sizeof(mr::ExportTable));
  mr::KeyTable& keys = *reinterpret_cast<mr::KeyTable*>(tables.data());
  mr::Regions regions{
      *this, gettid(), keys, *reinterpret_cast<mr::ExportTable*>(&keys + 1), MemoryMode::kCopy,
      false};
  std::optional<mr::Region> region;

 private:
  void quiesce(uint32_t) override { ++grace_periods, during_grace_period(); }
  void withdrawn() override {}
};

struct EventsOfSharedPages : Events {
  EventsOfSharedPages() : Events(MAP_SHARED) {}
};

TEST_F(Events, ProtectionIsIgnored) { expect_access_to_a_closed_page(); }
TEST_F(EventsOfSharedPages, ProtectionIsIgnored) { expect_access_to_a_closed_page(); }

TEST_F(Events, TheCautionPrecedesTheGracePeriodAndEndsWithTheProtection) {
  during_grace_period = [&] { EXPECT_TRUE(irregular(1)); };
  protect(all, kReadWrite | PROT_EXEC);
  EXPECT_EQ(grace_periods, 0);
  protect(page(1), PROT_READ);
  EXPECT_TRUE(irregular(1) && !irregular(0) && !irregular(2));
  protect(page(1), PROT_NONE);
  protect(all, kReadWrite);
  EXPECT_EQ(grace_periods, 1);
  EXPECT_EQ(at(all.begin).cautions(all.size()), 0U);
  protect(page(1), PROT_READ);
  EXPECT_EQ(grace_periods, 2);
}

TEST_F(Events, OnlyHolesAreRefused) {
  for (const size_t index : {0, 2}) Change(Change::Kind::kUnmap, page(index)).unmapped(page(index));
  const auto write = [&](uintptr_t address) {
    const std::array<std::byte, 2> bytes{};
    return regions.memory.write(at(address), bytes.data(), bytes.size());
  };
  EXPECT_EQ(write(page(0).begin), EFAULT);
  EXPECT_EQ(write(page(1).begin), 0);
  EXPECT_EQ(write(page(1).end - 1), EFAULT);
  EXPECT_FALSE(irregular(3));
}

TEST_F(Events, ACallThatChangesNothingLeavesNoCaution) {
  { const Change change(Change::Kind::kUnmap, all); }
  EXPECT_EQ(at(all.begin).cautions(all.size()), 0U);
}

TEST_F(Events, OnlyTheFirstFreePassesTheFilter) {
  EXPECT_TRUE(mr::events::touch_unfreed(page(1)));
  mr::events::before_free(page(1));
  EXPECT_EQ(grace_periods, 1);
  EXPECT_EQ(at(all.begin).cautions(1), mr::KeyEntry::kMayVanish);
  EXPECT_FALSE(mr::events::touch_unfreed(all));
  EXPECT_TRUE(mr::events::touch(all) && mr::events::any_freed());
  region.reset();
  EXPECT_FALSE(mr::events::any() || mr::events::any_freed());
}

TEST_F(Events, TheLibrarysOwnCallsWaitForNobody) {
  const os::InLibrary in_library;
  protect(page(1), PROT_NONE);
  EXPECT_TRUE(irregular(1));
  EXPECT_EQ(grace_periods, 0);
}

TEST_F(Events, AnMrThatIsRegisteredMeanwhileGetsNoHole) {
  during_grace_period = [&] { register_all(0); };
  Change(Change::Kind::kUnmap, all).unmapped(all);
  EXPECT_EQ(grace_periods, 1);
  EXPECT_FALSE(irregular(0));
}

TEST(NumberPool, HandsOutEachNumberOnceAndTheLongestRestedFirst) {
  check_property([](Choices& choices) {
    const uint32_t first = choices.below(100);
    const uint32_t count = 1 + choices.below(8);
    NumberPool pool("numbers", first, first + count - 1);
    std::deque<uint32_t> available(count);
    std::iota(available.begin(), available.end(), first);
    std::vector<uint32_t> taken;
    while (choices.left()) {
      if (const uint32_t index = choices.below(2 * count); index < taken.size()) {
        pool.give_back(available.emplace_back(taken[index]));
        taken.erase(taken.begin() + index);
        continue;
      }
      try {
        taken.push_back(pool.take());
        require_equal(taken.back(), available.at(0));
        available.pop_front();
      } catch (const Refusal& refusal) {
        require(available.empty() && refusal.error == ENOMEM);
      }
    }
  });
}

TEST(NumberPool, ReusesANumberLateButDoesNotGrowForEver) {
  NumberPool pool("numbers", 1, 1 << 20);
  std::vector<uint32_t> numbers(10'000);
  for (uint32_t& number : numbers) number = PooledNumber(pool);
  EXPECT_EQ(std::set(numbers.begin(), numbers.begin() + 1000).size(), 1000U);
  EXPECT_LT(std::ranges::max(numbers), 2000U);
}

// Pages of many kinds, in a range of addresses that nothing else changes.
class Patchwork {
 public:
  // Enough that their text is longer than the reader's buffer.
  static constexpr uint32_t kPatches = 64;

  Patchwork() {
    const Range anywhere{0, kPatches * os::page_size()};
    range.begin = os::raw::map(anywhere, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS);
    range.end = range.begin + anywhere.size();
  }
  ~Patchwork() { os::raw::unmap(range); }
  Patchwork(const Patchwork&) = delete;
  Patchwork& operator=(const Patchwork&) = delete;

  [[nodiscard]] Range page(uint32_t index) const {
    return {range.begin + index * os::page_size(), range.begin + (index + 1) * os::page_size()};
  }

  // Gives what Maps should say of the page, but for the numbers of its file.
  os::Vma patch(uint32_t index, Choices& choices) {
    const uint32_t kind = choices.below(3);
    const os::Vma vma{.range = page(index),
                      .protection = static_cast<int>(choices.below(4)),
                      .shared = kind == 2,
                      .inode = kind > 0,
                      .offset = kind > 0 ? choices.below(3) * os::page_size() : 0};
    const int flags = (vma.shared ? MAP_SHARED : MAP_PRIVATE) | (kind > 0 ? 0 : MAP_ANONYMOUS);
    require(os::raw::map(vma.range, vma.protection, flags | MAP_FIXED, file_.get(), vma.offset) >
            0);
    return vma;
  }

  Range range;

 private:
  // The name makes a line longer than the part that is parsed.
  os::Fd file_{memfd_create(std::string(200, 'n').c_str(), MFD_CLOEXEC)};
};

// Before Linux 6.11 the first method falls back on the second, and only the last check tells.
TEST(Maps, GivesTheSameAnswersByBothMethods) {
  check_property([](Choices& choices) {
    Patchwork pages;
    const uint32_t hole = 1 + choices.below(Patchwork::kPatches - 2);
    std::vector<os::Vma> patches;
    patches.reserve(Patchwork::kPatches);
    for (uint32_t i = 0; i < Patchwork::kPatches; ++i) patches.push_back(pages.patch(i, choices));
    os::Maps query(os::Maps::Method::kQuery);
    os::Maps text(os::Maps::Method::kText);
    require(query && text);
    os::raw::unmap(pages.page(hole));

    for (const uint32_t stride : {1U, 1 + hole}) {
      for (uint32_t i = 0; i < Patchwork::kPatches; i += stride) {
        const os::Vma& made = patches[i + (i == hole)];
        const uintptr_t address = pages.page(i).begin + i;
        const os::Vma one = query.next(address).value_or(os::Vma{});
        const os::Vma other = text.next(address).value_or(os::Vma{});
        // The outermost may merge with neighbours, which come and go.
        require((one.range & pages.range) == (other.range & pages.range));
        require(one.protection == other.protection && one.shared == other.shared &&
                one.device == other.device && one.inode == other.inode &&
                one.offset == other.offset);
        const os::Vma part = other.within(made.range);
        require(part.range == made.range && part.protection == made.protection &&
                part.shared == made.shared && part.anonymous() == made.anonymous() &&
                (part.anonymous() || part.offset == made.offset));
      }
      query.rewind();
      text.rewind();
    }
  });
}

}  // namespace
}  // namespace hv::test
