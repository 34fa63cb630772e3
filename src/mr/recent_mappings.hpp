// Before Linux 6.11 a mapping is found only by reading /proc/self/maps up to it. This cache keeps
// the last few private, writable mappings, so that another MR in one of them reads nothing.
#pragma once

#include <array>
#include <optional>

#include "mr/memory_events.hpp"
#include "os/maps.hpp"

namespace hv::mr {

// The `surveying_` mutex of Regions guards it.
class RecentMappings {
 public:
  // The mapping that holds all of `bytes`, if it is known. Call it before reading any mapping.
  std::optional<os::Vma> find(os::Range bytes) {
    if (const uint32_t calls = events::mapping_calls; std::exchange(calls_, calls) != calls)
      ranges_ = {};
    for (const os::Range range : ranges_) {
      // malloc maps and unmaps unseen, but its pages are all private and writable.
      if ((range & bytes) == bytes && os::is_mapped(bytes.pages()))
        return os::Vma{.range = range, .protection = kReadWrite};
    }
    return std::nullopt;
  }

  void add(const os::Vma& vma) {
    if (!vma.shared && vma.protection == kReadWrite) ranges_[added_++ % ranges_.size()] = vma.range;
  }

 private:
  static constexpr int kReadWrite = PROT_READ | PROT_WRITE;

  std::array<os::Range, 16> ranges_;
  size_t added_ = 0;
  uint32_t calls_ = 0;
};

}  // namespace hv::mr
