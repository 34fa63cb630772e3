// The start of a process's segment: everything that a peer needs to play this process's adapter.
#pragma once

#include "base/settings.hpp"
#include "mr/exports.hpp"
#include "mr/keys.hpp"
#include "os/robust_mutex.hpp"
#include "shm/hazard.hpp"
#include "shm/link_status.hpp"
#include "shm/multicast.hpp"
#include "shm/port_counters.hpp"
#include "shm/qp_record.hpp"

namespace hv::shm {

// Changes with any structure in the segment. Processes with different layouts do not talk.
constexpr uint32_t kLayoutVersion = 0x6876000b;

// Counts of the packets that have arrived: accepted, or dropped for each cause.
struct WireCounters {
  os::Relaxed<uint64_t> received;
  os::Relaxed<uint64_t> malformed;
  os::Relaxed<uint64_t> corrupt;
  os::Relaxed<uint64_t> foreign;  // For no QP that takes it from that sender.
  os::Relaxed<uint64_t> overflow;
};

// Only `alive` is ever constructed. The other fields start as the file's zeros, and take no memory
// until they are used.
struct SegmentHeader {
  // Seq_cst: after showing a hazard pointer, a requester either sees the new epoch and the change
  // before it, or the owner's grace period sees the hazard pointer.
  [[nodiscard]] uint64_t load_epoch() const { return epoch.load(std::memory_order_seq_cst); }
  void advance_epoch() { epoch.fetch_add(1, std::memory_order_seq_cst); }

  // QpRecord::fail(), followed by a new epoch, since fast paths look only at the epoch.
  void fail(QpRecord& qp, StateWord seen, std::optional<ibv_event_type> event) {
    qp.fail(seen, event);
    advance_epoch();
  }

  // Another process may have written anything there.
  [[nodiscard]] std::string device_name(const QpRecord& qp) const {
    const auto name = device_names[qp.device_index % kMaxDevices];
    return {name.begin(), std::ranges::find(name, '\0')};
  }

  // What `hostverbs ps` and other tools read first.
  struct Identity {
    os::Relaxed<uint32_t> layout;
    os::Relaxed<pid_t> pid;  // In the process's own pid namespace.
    os::Relaxed<pid_t> run;  // os::run_pid().
    os::Relaxed<uint32_t> block;
    os::Relaxed<uint32_t> qps_used;  // No higher index has had a QP.
    os::Relaxed<uint32_t> journal;   // The offset of the checker's check::Journal, or 0.
    os::Relaxed<MemoryMode> memory;
  } identity;

  os::RobustMutex alive;  // The background thread holds it, so peers see the process die.

  // A WR of this process waits for a peer.
  alignas(os::kCacheLinePair) os::Relaxed<uint8_t> wants_wake;
  std::atomic<uint8_t> missed_wake_up;  // A peer found our socket full.
  // Advances after a QP is modified or fails, or anything is revoked. That invalidates the
  // requesters' translation caches.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> epoch;
  // The offset of the RequestRing that was last posted to, or 0. Every poll of a CQ serves that
  // ring.
  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> active_ring;
  os::Relaxed<uint32_t> attendance;  // How often the background thread has begun to spin.
  HazardTable hazards;
  alignas(os::kCacheLinePair) WireCounters wire;
  // Written before the process has any QP.
  std::array<std::array<char, IBV_SYSFS_NAME_MAX>, kMaxDevices> device_names;
  alignas(os::kCacheLinePair) LinkStatus links;
  PortCounters counters;
  GroupTable groups;
  mr::ExportTable exports;
  std::array<QpRecord, kMaxQp> qps;
  mr::KeyTable keys;
};

}  // namespace hv::shm
