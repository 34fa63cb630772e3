// The start of a process's segment: everything that a peer needs to play this process's adapter.
#pragma once

#include <optional>

#include "device/multicast.hpp"
#include "device/visits.hpp"
#include "mr/exports.hpp"
#include "os/robust_mutex.hpp"
#include "os/settings.hpp"
#include "queue/send_queue.hpp"

namespace hv::device {

// Changes with any structure in the segment. Processes with different layouts do not talk.
constexpr uint32_t kLayoutVersion = 0x68760004;

// What `hostverbs ps` shows of a QP. Each counter has one writer at a time.
struct QpStatistics {
  enum class Link : uint8_t { kNone, kLocal, kSocket, kWire };

  void reset() { std::construct_at(this); }

  os::Relaxed<uint64_t> sent_bytes;  // Of all requests that succeeded.
  os::Relaxed<uint64_t> received_bytes;
  os::Relaxed<uint64_t> copies;  // By a system call.
  os::Relaxed<uint64_t> retries;
  os::Relaxed<uint64_t> rnr_retries;
  os::Relaxed<uint64_t> dropped_sends;
  os::Relaxed<uint64_t> dropped_packets;
  os::Relaxed<uint64_t> send_errors;
  os::Relaxed<uint64_t> receive_errors;
  std::array<os::Relaxed<uint64_t>, 2> peer;  // An os::Address.
  os::Relaxed<uint32_t> send_depth;
  os::Relaxed<Link> link;
};

struct QpRecord {
  [[nodiscard]] ibv_qp_state load_state() const {
    // Pairs with the owner's changes, and follows a Visit.
    return static_cast<ibv_qp_state>(state.load(std::memory_order_seq_cst) % 8);
  }

  // Pairs with the store in Qp::follow_cq().
  [[nodiscard]] uint32_t load_cq() const { return cq.load(std::memory_order_seq_cst); }

  static bool can_receive(uint32_t now) { return now >= IBV_QPS_RTR && now <= IBV_QPS_SQE; }

  // Moves a QP that can receive to the error state. The owner raises `event`, if any, when it next
  // attends to the QP.
  void fail(std::optional<ibv_event_type> raised) {
    uint32_t now = load_state();
    if (can_receive(now) && raised) event = static_cast<uint8_t>(*raised + 1);
    // Pairs with load_state(), which then shows the event too.
    while (can_receive(now) && !state.compare_exchange_weak(now, IBV_QPS_ERR)) {
    }
  }

  // The owner writes these, seldom. All zeros is a QP in RESET, or none.
  alignas(os::kApart) std::atomic<uint32_t> state;
  os::Relaxed<uint32_t> type;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint32_t> access;
  os::Relaxed<uint32_t> qkey;
  os::Relaxed<uint32_t> dest_qpn;
  os::Relaxed<uint32_t> receives;  // A queue::ReceiveHeader.
  std::atomic<uint32_t> cq;        // A queue::CqHeader.
  os::Relaxed<uint64_t> xrc_domain;
  os::Relaxed<uint8_t> mtu;
  os::Relaxed<uint8_t> min_rnr_timer;
  os::Relaxed<uint8_t> max_dest_rd_atomic;

  // The requester writes these.
  alignas(os::kApart) os::Relaxed<uint32_t> expected_psn;
  os::Relaxed<uint8_t> established;  // A request arrived in RTR.
  os::Relaxed<uint8_t> event;        // An ibv_event_type plus one, or 0.
  // A persistent flush, for the owner to make. It is pending while the two counts differ.
  os::Relaxed<uint32_t> flush_key;
  os::Relaxed<uint64_t> flush_address;
  os::Relaxed<uint64_t> flush_length;
  os::Relaxed<uint8_t> flush_level;
  std::atomic<uint32_t> flushes_asked;
  std::atomic<uint32_t> flushes_made;
  os::Relaxed<int32_t> flush_error;

  alignas(os::kApart) queue::SendCounters sends;
  QpStatistics statistics;
};
static_assert(sizeof(QpRecord) == 3 * os::kApart);

// Packets that have arrived: for us; and dropped, by cause.
struct WireCounters {
  os::Relaxed<uint64_t> received;
  os::Relaxed<uint64_t> malformed;
  os::Relaxed<uint64_t> corrupt;
  os::Relaxed<uint64_t> foreign;  // For no QP that takes it from that sender.
  os::Relaxed<uint64_t> overflow;
};

// Only `locks` is ever constructed. The rest starts as the file's zeros, and costs nothing until it
// is used.
struct Shared {
  // These two pair: a requester sees the new epoch and the change, or the owner sees its visit.
  [[nodiscard]] uint64_t load_epoch() const { return epoch.load(std::memory_order_seq_cst); }
  void advance_epoch() { epoch.fetch_add(1, std::memory_order_seq_cst); }

  // For tools, which know nothing else of the process.
  struct Identity {
    os::Relaxed<uint32_t> layout;
    os::Relaxed<pid_t> pid;  // In its own namespace.
    os::Relaxed<uint32_t> block;
    os::Relaxed<uint32_t> qps_used;  // No higher index has had a QP.
    os::Relaxed<uint32_t> journal;   // The checker's, or 0.
    os::Relaxed<os::MemoryMode> memory;
  } identity;

  struct Locks {
    os::RobustMutex alive;  // Held by the background thread.
    std::array<os::RobustMutex, 64> atomics;
  } locks;

  alignas(os::kApart) os::Relaxed<uint8_t> wants_wake;  // A send here sleeps on some peer.
  std::atomic<uint8_t> missed_notice;                   // A peer found our socket full.
  // Advances after a QP is modified or anything is revoked, and ends what requesters remember.
  alignas(os::kApart) std::atomic<uint64_t> epoch;
  VisitTable visits;
  alignas(os::kApart) WireCounters wire;
  GroupTable groups;
  mr::ExportTable exports;
  std::array<QpRecord, kMaxQp> qps;
  mr::KeyTable keys;
};

}  // namespace hv::device
