// A process's share of its devices' port counters. The data path keeps only each QP's statistics,
// and whoever reads a counter adds those up.
#pragma once

#include "base/counters.hpp"
#include "base/limits.hpp"
#include "fabric/page.hpp"

namespace hv::shm {

struct QpRecord;
struct SegmentHeader;

using Counts = std::array<uint64_t, kCounters>;

// In the segment. Its devices are in the order of LinkStatus::devices.
struct PortCounters {
  struct DeviceCounts {
    std::array<os::Relaxed<uint64_t>, kCounters> of_destroyed_qps;
    // How much has been added to the run's page. Relaxed: only a count.
    std::array<std::atomic<uint64_t>, kCounters> collected;
  };

  // A seqlock, which is odd while a QP's counts move to `of_destroyed_qps`. The owner's control
  // mutex serializes its writers.
  std::atomic<uint32_t> sequence;
  std::array<DeviceCounts, kMaxDevices> devices;
};

// Marks a QP's record as unused, and keeps its counts. The caller holds the control mutex.
void end_record(SegmentHeader& segment, QpRecord& record);

// What a process has counted on one of its devices. Any process may ask. If the owner is stopped in
// end_record(), it gives what was last collected.
Counts count_device(const SegmentHeader& segment, size_t device);

// Adds to the run's page whatever a process of that run has counted since the last call. Any number
// of processes may do so at once, and each count is added once. So a port's counters never fall,
// and outlast the process.
void collect_counts(SegmentHeader& segment, fabric::Page& page);

}  // namespace hv::shm
