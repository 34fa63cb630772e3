// The responder's rules: which requests a QP takes, and how it answers the others. They read only
// the target's segment, so they serve whoever plays its adapter.
#pragma once

#include <optional>

#include "base/opcodes.hpp"
#include "base/outcome.hpp"
#include "queue/receive_list.hpp"
#include "shm/segment_header.hpp"
#include "transport/rules/retry_timer.hpp"

namespace hv::transport {

// What the headers of a request's packets would say.
struct Request {
  ibv_qp_type type;  // Of the QP that it is meant for.
  ibv_wr_opcode opcode;
  uint32_t source_qpn;
  uint32_t psn;
  uint32_t qkey;
  uint32_t length;
  uint8_t mtu;
  uint64_t device;  // The digest of its destination address; 0 for any device, as for a group.
};

// How a QP rejects a request: what each side's program sees of it.
struct Nak {
  Fault fault;
  ibv_wc_status for_requester = IBV_WC_SUCCESS;
  // The responder's program gets either this event, or the status of the receive that was used up.
  std::optional<ibv_event_type> event;
  ibv_wc_status for_receive = IBV_WC_SUCCESS;
};

inline Nak access_error(const Fault& fault) {
  return {fault, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR};
}

// An access error of a request that has already used up a receive.
inline Nak late_access_error(const Fault& fault) {
  return {fault, IBV_WC_REM_ACCESS_ERR, std::nullopt, IBV_WC_LOC_ACCESS_ERR};
}

inline Nak receive_error(const Fault& fault) {
  if (fault.reason == Reason::kReceiveTooShort) {
    return {fault, IBV_WC_REM_INV_REQ_ERR, std::nullopt, IBV_WC_LOC_LEN_ERR};
  }
  return {fault, IBV_WC_REM_OP_ERR, std::nullopt, IBV_WC_LOC_PROT_ERR};
}

// The access flag that both the QP and the MR must have; 0 for a send or a flush.
constexpr uint32_t access_needed(ibv_wr_opcode opcode) {
  if (is_send(opcode) || opcode == newer::kWrFlush) return 0;
  if (opcode == IBV_WR_RDMA_READ) return IBV_ACCESS_REMOTE_READ;
  return is_atomic(opcode) ? IBV_ACCESS_REMOTE_ATOMIC : IBV_ACCESS_REMOTE_WRITE;
}

// What a request that has arrived at a QP needs of its rkey; or, for a send, of its receive's lkey.
constexpr mr::Use use_for(ibv_wr_opcode opcode, uint32_t pd, uint32_t qpn) {
  if (is_send(opcode)) return {false, pd, IBV_ACCESS_LOCAL_WRITE | mr::KeyEntry::kLive};
  return {true, pd, access_needed(opcode) | mr::KeyEntry::kLive, qpn};
}

constexpr uint32_t packets_of(uint32_t length, uint8_t mtu) {
  return length == 0 ? 1 : ((length - 1) >> mtu_bits(mtu)) + 1;
}

// True if a write takes its receive before its rkey is checked, so that the receive reports a bad
// one. Only a write's last packet shows its immediate, and the first has the rkey. UC drops the
// message, and keeps the receive.
inline bool takes_receive_first(const shm::QpRecord& qp, ibv_wr_opcode opcode, uint32_t length) {
  return opcode == IBV_WR_RDMA_WRITE_WITH_IMM && is_reliable(qp.type) &&
         packets_of(length, qp.mtu) == 1;
}

inline uint32_t psn_after(const Request& request) {
  return (request.psn + packets_of(request.length, request.mtu)) & kPsnMask;
}

// Why the QP, which is in `state`, ignores the request without any answer.
inline Fault ignores(const shm::QpRecord& qp, ibv_qp_state state, const Request& request) {
  if (!shm::QpRecord::can_receive(state)) [[unlikely]] {
    return qp.type == 0 ? Fault{Reason::kPeerMissing, "dest_qp_num"}
                        : Fault{Reason::kPeerNotReady, "qp_state", state, IBV_QPS_RTR};
  }
  // QP numbers are unique on the host, but on hardware a QP is reached only through its own
  // adapter.
  if (qp.device != 0 && request.device != 0 && qp.device != request.device) [[unlikely]]
    return {Reason::kNoRoute, "a dgid that belongs to another device than the peer's QP"};
  if (qp.type != request.type) [[unlikely]]
    return {Reason::kPeerMismatch, "qp_type", request.type, qp.type};
  if (request.type == IBV_QPT_UD) {
    if (qp.qkey != request.qkey) return {Reason::kQkeyMismatch, "qkey", request.qkey, qp.qkey};
    return {};
  }
  if (qp.dest_qpn != request.source_qpn) [[unlikely]]
    return {Reason::kPeerMismatch, "dest_qp_num", request.source_qpn, qp.dest_qpn};
  // UC takes the first packet of a message at any PSN.
  if (request.type != IBV_QPT_UC && qp.expected_psn() != request.psn) [[unlikely]]
    return {Reason::kPsnMismatch, "sq_psn", request.psn, qp.expected_psn()};
  return {};
}

// Why the QP calls the request invalid, whatever its keys.
inline Fault finds_invalid(const shm::QpRecord& qp, const Request& request) {
  const uint32_t needed = access_needed(request.opcode);
  if (needed & ~qp.access) [[unlikely]]
    return {Reason::kQpAccess, "qp_access_flags", needed, qp.access};
  if (is_answered(request.opcode) && qp.max_dest_rd_atomic == 0) [[unlikely]]
    return {Reason::kBelowLimit, "max_dest_rd_atomic", 0, 1};
  // Every packet but a message's last must be exactly as long as the MTU.
  const uint8_t mtu = qp.mtu;
  if (request.mtu != mtu && request.length > mtu_bytes(std::min(request.mtu, mtu))) [[unlikely]]
    return {Reason::kMtuMismatch, "path_mtu", mtu_bytes(request.mtu), mtu_bytes(mtu)};
  return {};
}

// Why an XRC_RECV QP cannot pass a request on to an XRC SRQ, whose context is in `state`. The
// caller's hazard pointer shows that context.
inline Fault check_xrc_srq(const shm::QpRecord& qp, const shm::QpRecord& xrc_context,
                           ibv_qp_state state, uint32_t srqn) {
  const bool found = shm::QpRecord::can_receive(state) && xrc_context.type == kXrcSrqType &&
                     xrc_context.xrc_domain == qp.xrc_domain;
  return found ? Fault{} : Fault{Reason::kNoXrcSrq, "remote_srqn", srqn};
}

inline Nak invalid_request(const Fault& fault) {
  const bool misaligned = fault.reason == Reason::kMisaligned;
  return {fault, IBV_WC_REM_INV_REQ_ERR,
          misaligned ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_REQ_ERR};
}

inline Fault check_alignment(uint64_t address) {
  return address % 8 == 0 ? Fault{} : Fault{Reason::kMisaligned, "remote_addr", address, 8};
}

inline Fault check_room(const queue::Receive& receive, uint64_t length) {
  uint64_t room = 0;
  for (uint32_t i = 0; i < receive.num_sge; ++i) room += receive.sges[i].length;
  return length <= room ? Fault{} : Fault{Reason::kReceiveTooShort, "length", length, room};
}

}  // namespace hv::transport
