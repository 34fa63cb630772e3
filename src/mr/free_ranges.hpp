// The unused parts of a range of addresses: best fit, and neighbours are joined.
#pragma once

#include <map>
#include <memory_resource>
#include <set>

#include "os/mapping.hpp"

namespace hv::mr {

// Allocates the arena's addresses, under the arena's mutex. If `memory` throws, addresses may be
// lost, but none is ever handed out twice.
class FreeRanges {
 public:
  explicit FreeRanges(std::pmr::memory_resource* memory) : by_address_(memory), by_size_(memory) {}

  void give(os::Range range) {
    if (range.empty()) return;
    auto after = by_address_.lower_bound(range.begin);
    if (after != by_address_.begin() && std::prev(after)->second == range.begin) {
      range.begin = remove(std::prev(after)->first).begin;
    }
    if (after != by_address_.end() && after->first == range.end) range.end = remove(range.end).end;
    by_address_.emplace(range.begin, range.end);
    by_size_.emplace(range.size(), range.begin);
  }

  // Empty if nothing fits. `size` is in whole pages, and `alignment` a power of two of them.
  os::Range take(size_t size, size_t alignment) {
    const auto aligned = [&](uintptr_t address) { return (address + alignment - 1) & -alignment; };
    auto fit = by_size_.lower_bound({size, 0});
    // The best fit may be misaligned. A range with room for any padding is then found without a
    // scan.
    if (fit != by_size_.end() && aligned(fit->second) + size > fit->second + fit->first) {
      fit = by_size_.lower_bound({size + alignment - os::page_size(), 0});
    }
    if (fit == by_size_.end()) return {};
    const os::Range whole = remove(fit->second);
    const os::Range taken{aligned(whole.begin), aligned(whole.begin) + size};
    give({whole.begin, taken.begin});
    give({taken.end, whole.end});
    return taken;
  }

 private:
  os::Range remove(uintptr_t begin) {
    const os::Range range{begin, by_address_.extract(begin).mapped()};
    by_size_.erase({range.size(), begin});
    return range;
  }

  std::pmr::map<uintptr_t, uintptr_t> by_address_;       // From begin to end.
  std::pmr::set<std::pair<size_t, uintptr_t>> by_size_;  // Size and begin.
};

}  // namespace hv::mr
