// A set of addresses, kept as ranges that neither overlap nor touch.
#pragma once

#include <map>
#include <memory_resource>

#include "os/mapping.hpp"

namespace hv::mr {

// Holds the unmapped or the protected parts of an MR. Its owner's lock guards it.
class RangeSet {
 public:
  explicit RangeSet(std::pmr::memory_resource* nodes) : begins_(nodes) {}

  void add(os::Range range) {
    if (range.empty()) return;
    auto next = begins_.lower_bound(range.begin);
    for (; next != begins_.end() && next->second <= range.end; next = begins_.erase(next))
      range = range | os::Range{next->second, next->first};
    begins_.emplace_hint(next, range.end, range.begin);
  }

  void remove(os::Range range) {
    if (!overlaps(range)) return;
    os::Range whole;
    for (auto next = begins_.upper_bound(range.begin);
         next != begins_.end() && next->second < range.end; next = begins_.erase(next)) {
      whole = whole | os::Range{next->second, next->first};
    }
    add({whole.begin, range.begin});
    add({range.end, whole.end});
  }

  [[nodiscard]] bool overlaps(os::Range range) const { return !first_part(range).empty(); }
  // `range` is not empty.
  [[nodiscard]] bool covers(os::Range range) const { return first_part(range) == range; }
  [[nodiscard]] os::Range hull() const {
    return begins_.empty() ? os::Range{}
                           : os::Range{begins_.begin()->second, begins_.rbegin()->first};
  }

 private:
  [[nodiscard]] os::Range first_part(os::Range range) const {
    const auto next = begins_.upper_bound(range.begin);
    return next == begins_.end() ? os::Range{} : range & os::Range{next->second, next->first};
  }

  std::pmr::map<uintptr_t, uintptr_t> begins_;  // Each range's beginning, by its end.
};

}  // namespace hv::mr
