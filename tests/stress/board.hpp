// What the stress test's processes share outside the device. A worker may die at any moment, so
// there are no locks, and each word stands alone.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

namespace hv::test {

inline constexpr uint32_t kWorkers = 4;
inline constexpr uint32_t kTrafficThreads = 2;

struct Board {
  // One worker's end of its connection to another.
  struct End {
    std::atomic<uint64_t> offer;  // An epoch, and below it the QP that has been reset for it.
    std::atomic<uint32_t> ready;  // The epoch for which that QP is in RTS.
    std::atomic<bool> sending;
    std::atomic<uint64_t> successes;
  };

  struct Desk {
    std::array<End, kWorkers> ends;
    std::atomic<uint32_t> window_key;  // It changes often, so a request may find it revoked.
    std::atomic<uint32_t> counter_key;
    std::atomic<uint32_t> recv_area_key;
    std::atomic<uint32_t> longest_message;
    // Of its counter, by all the others.
    std::atomic<uint64_t> adds_posted;
    std::atomic<uint64_t> adds_completed;
    std::array<std::atomic<uint64_t>, kTrafficThreads> turns;
    std::atomic<bool> dead;
  };

  // Either end asks for a new connection by advancing this.
  std::atomic<uint32_t>& epoch(uint32_t a, uint32_t b) {
    return epochs[std::min(a, b)][std::max(a, b)];
  }

  std::array<Desk, kWorkers> desks;
  std::array<std::array<std::atomic<uint32_t>, kWorkers>, kWorkers> epochs;
  std::atomic<bool> failed;
};

}  // namespace hv::test
