// The binary records of --trace. A process writes them to a ring in its tally's memfd, and the
// collector turns them into JSON.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace hv::check {

// One event. Since the ring overwrites its oldest records, each can be read without the others.
struct TraceRecord {
  // The comments name what `code` holds.
  enum class Kind : uint8_t {
    kQpCreated,
    kQpState,  // An ibv_qp_state.
    kQpReset,  // Its requests are discarded.
    kQpDestroyed,
    kSendPosted,    // An ibv_wr_opcode.
    kSendRetried,   // 1 after an RNR NAK, and 0 after a time-out.
    kSendDropped,   // A UC or UD message reached nobody.
    kSendFinished,  // The device is done with the request.
    kSendPolled,
    kReceivePosted,
    kReceivePolled,   // An ibv_wc_opcode.
    kPacketRejected,  // An ibv_wr_opcode.
    kCqArmed,
    kAsyncEvent,   // An ibv_event_type.
    kCmEvent,      // An rdma_cm_event_type.
    kPacketFault,  // How many copies of the packet arrive.
  };

  Kind kind;
  uint8_t code;
  uint8_t qp_type;
  uint8_t reserved;
  int32_t status;  // An ibv_wc_status, or a CM event's status.
  uint32_t qpn;    // These three name the objects concerned, and are 0 for none.
  uint32_t cq;
  uint32_t srq;     // For an XRC send, the remote_srqn.
  uint32_t rq;      // Names a QP's own receive queue within its process.
  uint32_t index;   // A send's count in its queue, a receive's WQE, or a CM id's port.
  uint32_t length;  // Bytes, or a packet's delay in microseconds.
  uint32_t peer_qpn;
  // A message's place among those that used a receive on its connection, from 1. Otherwise 0.
  uint32_t message;
  uint64_t wr_id;
  uint64_t time;  // os::ticks().
};

struct TraceSlot {
  // The record's place in the process's whole trace, from 1. It is 0 while the record is written,
  // so the collector passes over one that a crash cut short.
  uint64_t sequence;
  std::array<uint64_t, sizeof(TraceRecord) / sizeof(uint64_t)> record;
};
static_assert(sizeof(TraceSlot) == 64);

// A trace keeps the latest records, up to this many: of each process, and of the whole run.
constexpr size_t kMaxTraceRecords = 1 << 17;
using TraceRing = std::array<TraceSlot, kMaxTraceRecords>;

}  // namespace hv::check
