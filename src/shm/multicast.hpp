// Which QPs receive which multicast groups. Senders read their peers' tables.
#pragma once

#include <bit>

#include <algorithm>
#include "base/fault.hpp"
#include "base/limits.hpp"
#include "os/address.hpp"
#include "os/atomic.hpp"

namespace hv::shm {

// In the owner's segment. The owner changes it under the control mutex, and senders read it with no
// lock.
struct GroupTable {
  using Words = std::array<uint64_t, 2>;

  struct Entry {
    std::atomic<uint32_t> qpn;  // 0 while free.
    std::array<os::Relaxed<uint64_t>, 2> group;
  };

  Entry& add(const os::Address& group, uint32_t qpn) {
    // Relaxed: only this process writes the entries.
    const auto free = std::ranges::find_if(
        entries, [](const Entry& entry) { return entry.qpn.load(std::memory_order_relaxed) == 0; });
    const auto count = static_cast<uint32_t>(free - entries.begin()) + 1;
    require_at_most("max_total_mcast_qp_attach", count, kMaxAttachments, ENOMEM);
    std::ranges::copy(std::bit_cast<Words>(group), free->group.begin());
    // Release: the entry's group. Pairs with the acquires in next().
    free->qpn.store(qpn, std::memory_order_release);
    used = std::max<uint32_t>(used, count);
    return *free;
  }

  // The group's lowest QP number above `after`, or kMulticastQpn.
  [[nodiscard]] uint32_t next(const os::Address& group, uint32_t after) const {
    uint32_t lowest = kMulticastQpn;
    for (const Entry& entry : std::span(entries).first(std::min<uint32_t>(used, kMaxAttachments))) {
      // Acquire: the entry's group. Pairs with the release in add().
      const uint32_t qpn = entry.qpn.load(std::memory_order_acquire);
      // Reading the QP number again keeps a reused entry's old QP out of the new group.
      if (qpn > after && Words{entry.group[0], entry.group[1]} == std::bit_cast<Words>(group) &&
          entry.qpn.load(std::memory_order_acquire) == qpn) {
        lowest = std::min(lowest, qpn);
      }
    }
    return lowest;
  }

  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> used;
  std::array<Entry, kMaxAttachments> entries;
};

}  // namespace hv::shm
