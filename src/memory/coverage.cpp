#include "memory/coverage.hpp"

namespace hv::memory {

uint32_t Coverage::depth_at(uintptr_t address) const {
  const auto after = edges_.upper_bound(address);
  return after == edges_.begin() ? 0 : std::prev(after)->second.depth;
}

void Coverage::add(os::Range range) {
  // An edge that no range uses changes nothing, so it may stay if the second one finds no memory.
  const auto begin = edges_.try_emplace(range.begin, Edge{depth_at(range.begin), 0}).first;
  const auto end = edges_.try_emplace(range.end, Edge{depth_at(range.end), 0}).first;
  ++begin->second.ranges;
  ++end->second.ranges;
  for (auto edge = begin; edge != end; ++edge) ++edge->second.depth;
}

void Coverage::remove(os::Range range) noexcept {
  const auto begin = edges_.find(range.begin);
  const auto end = edges_.find(range.end);
  for (auto edge = begin; edge != end; ++edge) --edge->second.depth;
  if (--begin->second.ranges == 0) edges_.erase(begin);
  if (--end->second.ranges == 0) edges_.erase(end);
}

bool Coverage::touches(os::Range range) const {
  if (range.empty()) return false;
  if (depth_at(range.begin) > 0) return true;
  for (auto edge = edges_.upper_bound(range.begin); edge != edges_.end() && edge->first < range.end;
       ++edge) {
    if (edge->second.depth > 0) return true;
  }
  return false;
}

os::Range Coverage::first_free_pages(os::Range range) const {
  uint32_t depth = depth_at(range.begin);
  for (auto edge = edges_.upper_bound(range.begin); !range.empty(); ++edge) {
    const bool last = edge == edges_.end() || edge->first >= range.end;
    const os::Range pages = os::Range{range.begin, last ? range.end : edge->first}.whole_pages();
    if (depth == 0 && !pages.empty()) return pages;
    if (last) break;
    depth = edge->second.depth;
    range.begin = edge->first;
  }
  return {};
}

os::Range Coverage::longest_free_pages(os::Range range) const {
  os::Range longest;
  for_each_free_pages(range, [&](os::Range pages) {
    if (pages.size() > longest.size()) longest = pages;
  });
  return longest;
}

}  // namespace hv::memory
