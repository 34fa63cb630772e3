// Finds the ranges that overlap a given one, with no allocation. Whether there is any can be asked
// with no lock, as every free in the process does.
//
// It is a hierarchical hash grid. Each level divides the addresses into granules, eight times as
// large as the level below. A range is chained at the granule in which it begins, on the lowest
// level whose granules are at least as long, so it can reach only into the next granule.
#pragma once

#include <array>
#include <atomic>
#include <bit>

#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

// An index of items by their ranges of addresses. It starts as zeros, and touches its arrays only
// as they are used. The caller holds one lock for all calls, except where a function says
// otherwise.
template <class Item, uint32_t kCapacity>
class RangeIndex {
 public:
  [[nodiscard]] bool full() const { return count_ == kCapacity; }
  // Needs no lock.
  [[nodiscard]] bool empty() const { return count_ == 0; }

  // Returns the item's slot, which is never 0. The range is not empty, and the index not full.
  uint32_t insert(os::Range range, Item& item) {
    const Writing writing(version_);
    const uint32_t index = free_ != 0 ? std::exchange(free_, slots_[free_].next) : used_ + 1;
    used_ = std::max<uint32_t>(used_, index);
    const uint32_t level = level_of(range);
    Slot& slot = slots_[index];
    slot.range = range;
    slot.item = &item;
    slot.previous = 0;
    slot.next = uint32_t{bucket_of(range)};
    slots_[slot.next].previous = index;
    bucket_of(range) = index;
    levels_[level].hull = range | levels_[level].hull;
    ++levels_[level].count;
    levels_in_use_ = levels_in_use_ | 1U << level;
    hull_ = range | hull_;
    count_.add();
    return index;
  }

  void erase(uint32_t index) {
    const Writing writing(version_);
    Slot& slot = slots_[index];
    const os::Range range = slot.range;
    (slot.previous != 0 ? slots_[slot.previous].next : bucket_of(range)) = uint32_t{slot.next};
    slots_[slot.next].previous = slot.previous;
    slot.range = os::Range{};
    slot.item = nullptr;
    slot.next = std::exchange(free_, index);
    if (const uint32_t level = level_of(range); --levels_[level].count == 0) {
      levels_[level].hull = os::Range{};
      levels_in_use_ = levels_in_use_ & ~(1U << level);
    }
    count_ = count_ - 1;
    if (empty()) hull_ = os::Range{};
  }

  // Null if the slot is free.
  [[nodiscard]] Item* at(uint32_t index) const { return slots_[index].item; }

  // Calls `callback` once with each item that overlaps `range`, until it returns true.
  template <class Callback>
  bool any_of(os::Range range, Callback callback) const {
    return search(range, [&](const Slot& slot, bool hit) { return hit && callback(*slot.item); });
  }

  // Whether any item overlaps `range`. It needs no lock, and may wrongly say yes while the index
  // changes.
  [[nodiscard]] bool may_overlap(os::Range range) const {
    // A hull never leaves out a range that stays in the index, so it needs no sequence check.
    if ((range & hull_).empty()) [[likely]]
      return false;
    // Acquire, here and in the fence: the loads between them saw no half-made change if the version
    // is even and the same. They pair with the two releases in Writing.
    const uint32_t version = version_.load(std::memory_order_acquire);
    const auto changed = [&] {
      std::atomic_thread_fence(std::memory_order_acquire);
      return version % 2 != 0 || version_.load(std::memory_order_relaxed) != version;
    };
    // A chain that changes could lead in a circle, so each step checks.
    return search(range, [&](const Slot&, bool hit) { return hit || changed(); }) || changed();
  }

 private:
  static constexpr uint32_t kBucketBits = 17;
  static constexpr uint32_t kLevels = 19;
  static constexpr uint32_t shift_of(uint32_t level) { return 9 + 3 * level; }

  // A range that readers load without the lock.
  class SharedRange {
   public:
    operator os::Range() const { return {begin_, end_}; }
    SharedRange& operator=(os::Range range) {
      begin_ = range.begin;
      end_ = range.end;
      return *this;
    }

   private:
    os::Relaxed<uintptr_t> begin_;
    os::Relaxed<uintptr_t> end_;
  };

  // One item, in the chain of its bucket. Slot 0 ends each chain.
  struct Slot {
    SharedRange range;
    os::Relaxed<uint32_t> next;  // In its bucket, or in the free list.
    uint32_t previous;
    Item* item;
  };

  struct Level {
    SharedRange hull;
    uint32_t count;
  };

  // The writer's half of a sequence lock.
  class Writing {
   public:
    explicit Writing(std::atomic<uint32_t>& version) : version_(version) {
      version_.fetch_add(1, std::memory_order_relaxed);
      std::atomic_thread_fence(std::memory_order_release);
    }
    ~Writing() { version_.fetch_add(1, std::memory_order_release); }
    Writing(const Writing&) = delete;
    Writing& operator=(const Writing&) = delete;

   private:
    std::atomic<uint32_t>& version_;
  };

  static uint32_t level_of(os::Range range) {
    const auto bits = static_cast<uint32_t>(std::bit_width(range.size() - 1));
    return bits <= shift_of(0) ? 0 : std::min((bits - shift_of(0) + 2) / 3, kLevels - 1);
  }

  // Neighbouring granules have neighbouring buckets, so that few pages are touched.
  static uint32_t hash(uint32_t level, uintptr_t granule) {
    const uint64_t far = (granule >> kBucketBits) * kLevels + level;
    return (granule + (far * 0x9e3779b97f4a7c15 >> 32)) % (1U << kBucketBits);
  }

  os::Relaxed<uint32_t>& bucket_of(os::Range range) {
    const uint32_t level = level_of(range);
    return buckets_[hash(level, range.begin >> shift_of(level))];
  }

  // Calls `stop(slot, hit)` for each slot that it passes, until that returns true. `hit` is true
  // exactly once for each slot that overlaps `range`.
  template <class Stop>
  bool search(os::Range range, Stop stop) const {
    for (uint32_t levels = levels_in_use_; levels != 0; levels &= levels - 1) {
      const uint32_t level = std::countr_zero(levels);
      const os::Range part = range & levels_[level].hull;
      if (part.empty()) continue;
      const uint32_t shift = shift_of(level);
      const auto step = [&](const Slot& slot, uintptr_t first, uintptr_t last) {
        const os::Range found = slot.range;
        return stop(slot, !(found & range).empty() && level_of(found) == level &&
                              found.begin >> shift >= first && found.begin >> shift <= last);
      };
      const uintptr_t first = std::max<uintptr_t>(part.begin >> shift, 1) - 1;
      const uintptr_t last = (part.end - 1) >> shift;
      if (const uint32_t used = used_; last - first > used) {
        for (uint32_t i = 1; i <= used; ++i) {
          if (step(slots_[i], first, last)) return true;
        }
        continue;
      }
      for (uintptr_t granule = first; granule <= last; ++granule) {
        for (uint32_t i = buckets_[hash(level, granule)]; i != 0; i = slots_[i].next) {
          if (step(slots_[i], granule, granule)) return true;
        }
      }
    }
    return false;
  }

  SharedRange hull_;
  os::Relaxed<uint32_t> count_;
  std::atomic<uint32_t> version_;  // Odd during a change.
  os::Relaxed<uint32_t> levels_in_use_;
  os::Relaxed<uint32_t> used_;  // The highest slot ever.
  uint32_t free_;
  std::array<Level, kLevels> levels_;
  std::array<os::Relaxed<uint32_t>, 1U << kBucketBits> buckets_;
  std::array<Slot, kCapacity + 1> slots_;
};

}  // namespace hv::mr
