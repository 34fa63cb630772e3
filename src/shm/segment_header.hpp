// The start of a process's segment: everything that a peer needs to play this process's adapter.
#pragma once

#include "base/settings.hpp"
#include "mr/exports.hpp"
#include "mr/keys.hpp"
#include "os/robust_mutex.hpp"
#include "shm/hazard.hpp"
#include "shm/multicast.hpp"
#include "shm/qp_record.hpp"

namespace hv::shm {

// Changes with any structure in the segment. Processes with different layouts do not talk.
constexpr uint32_t kLayoutVersion = 0x68760007;

// Packets that have arrived: for us; and dropped, by cause.
struct WireCounters {
  os::Relaxed<uint64_t> received;
  os::Relaxed<uint64_t> malformed;
  os::Relaxed<uint64_t> corrupt;
  os::Relaxed<uint64_t> foreign;  // For no QP that takes it from that sender.
  os::Relaxed<uint64_t> overflow;
};

// Only `alive` is ever constructed. The rest starts as the file's zeros, and costs nothing until it
// is used.
struct SegmentHeader {
  // These two pair: a requester sees the new epoch and the change, or the owner sees its hazard.
  [[nodiscard]] uint64_t load_epoch() const { return epoch.load(std::memory_order_seq_cst); }
  void advance_epoch() { epoch.fetch_add(1, std::memory_order_seq_cst); }

  // As QpRecord::fail(). Fast paths look only at the epoch.
  void fail(QpRecord& qp, StateWord seen, std::optional<ibv_event_type> event) {
    qp.fail(seen, event);
    advance_epoch();
  }

  // For tools, which know nothing else of the process.
  struct Identity {
    os::Relaxed<uint32_t> layout;
    os::Relaxed<pid_t> pid;  // In its own namespace.
    os::Relaxed<uint32_t> block;
    os::Relaxed<uint32_t> qps_used;  // No higher index has had a QP.
    os::Relaxed<uint32_t> journal;   // The checker's, or 0.
    os::Relaxed<MemoryMode> memory;
  } identity;

  os::RobustMutex alive;  // Held by the background thread.

  alignas(os::kCacheLinePair) os::Relaxed<uint8_t> wants_wake;  // A send here sleeps on some peer.
  std::atomic<uint8_t> missed_wake_up;                          // A peer found our socket full.
  // Advances after a QP is modified or fails, or anything is revoked, and ends what requesters
  // remember.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> epoch;
  // The offset of the shm::RequestRing that was last posted to. Every poll of a CQ looks at that
  // one.
  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> active_ring;
  os::Relaxed<uint32_t> attendance;  // How often the background thread has begun to spin.
  HazardTable hazards;
  alignas(os::kCacheLinePair) WireCounters wire;
  GroupTable groups;
  mr::ExportTable exports;
  std::array<QpRecord, kMaxQp> qps;
  mr::KeyTable keys;
};

}  // namespace hv::shm
