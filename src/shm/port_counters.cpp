#include "shm/port_counters.hpp"

#include "shm/segment_header.hpp"

namespace hv::shm {
namespace {

// In the order of Counter. A QP's statistics go by whose WR it was, and a port's counters by the
// direction in which the bytes went.
Counts counts_of(const QpRecord& record) {
  const QpStatistics& own = record.statistics;
  const PeerTraffic& peer = record.peer_traffic;
  const uint64_t sent = own.sent_bytes;
  const uint64_t fetched = own.fetched_bytes;
  const uint64_t in_receives = peer.written_with_immediate_bytes;
  // The owner counts on meanwhile, so a part may be ahead of its whole.
  const auto without = [](uint64_t all, uint64_t part) { return all - std::min(all, part); };
  return {without(sent, fetched) + peer.read_bytes,
          own.received_bytes + without(peer.written_bytes, in_receives) + fetched,
          own.retries,
          own.rnr_retries,
          own.dropped_sends,
          own.dropped_packets,
          own.send_errors,
          own.receive_errors};
}

}  // namespace

void end_record(SegmentHeader& segment, QpRecord& record) {
  PortCounters& counters = segment.counters;
  auto& kept = counters.devices[record.device_index % kMaxDevices].of_destroyed_qps;
  const Counts counts = counts_of(record);
  // The fence and the last release order the stores between the two changes of the sequence. They
  // pair with the acquires in count_device().
  counters.sequence.fetch_add(1, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_release);
  for (size_t i = 0; i < kCounters; ++i) kept[i].add(counts[i]);
  record.type = 0;
  counters.sequence.fetch_add(1, std::memory_order_release);
}

Counts count_device(const SegmentHeader& segment, size_t device) {
  constexpr int kMostTries = 100;
  const PortCounters& counters = segment.counters;
  const PortCounters::DeviceCounts& own = counters.devices[device];
  Counts sum{};
  for (int tries = 0; tries < kMostTries; ++tries) {
    // Both acquires pair with end_record(): an unchanged even sequence means that no QP was counted
    // twice, or missed.
    const uint32_t before = counters.sequence.load(std::memory_order_acquire);
    std::ranges::copy(own.of_destroyed_qps, sum.begin());
    const uint32_t used = std::min<uint32_t>(segment.identity.qps_used, kMaxQp);
    for (const QpRecord& record : std::span(segment.qps).first(used)) {
      if (record.type == 0 || record.device_index != device) continue;
      // Acquire: the statistics were reset before the type was set. Pairs with the QP's
      // constructor.
      std::atomic_thread_fence(std::memory_order_acquire);
      std::ranges::transform(sum, counts_of(record), sum.begin(), std::plus());
    }
    std::atomic_thread_fence(std::memory_order_acquire);
    if (before % 2 == 0 && counters.sequence.load(std::memory_order_relaxed) == before) return sum;
  }
  for (size_t i = 0; i < kCounters; ++i) sum[i] = own.collected[i].load(std::memory_order_relaxed);
  return sum;
}

void collect_counts(SegmentHeader& segment, fabric::Page& page) {
  for (size_t device = 0; device < kMaxDevices; ++device) {
    const os::Address address = segment.links.devices[device].load_address();
    fabric::PortRecord* port = address == os::Address() ? nullptr : page.port_for(address);
    if (!port) continue;
    const Counts counts = count_device(segment, device);
    for (size_t i = 0; i < kCounters; ++i) {
      std::atomic<uint64_t>& collected = segment.counters.devices[device].collected[i];
      uint64_t before = collected.load(std::memory_order_relaxed);
      while (before < counts[i] &&
             !collected.compare_exchange_weak(before, counts[i], std::memory_order_relaxed)) {
      }
      if (before < counts[i])
        port->counters[i].fetch_add(counts[i] - before, std::memory_order_relaxed);
    }
  }
}

}  // namespace hv::shm
