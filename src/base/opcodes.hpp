// Which opcodes each type of QP sends, and what each opcode needs.
#pragma once

#include <array>

#include "base/newer_verbs.hpp"

namespace hv {

// The type of an XRC SRQ's context: a hidden QP with the SRQ's number, PD and CQ, through which
// requests reach the SRQ.
constexpr auto kXrcSrqType = static_cast<ibv_qp_type>(IBV_QPT_XRC_RECV + 1);

constexpr bool is_xrc(uint32_t type) {
  return type == IBV_QPT_XRC_SEND || type == IBV_QPT_XRC_RECV;
}
constexpr bool is_reliable(uint32_t type) { return type == IBV_QPT_RC || is_xrc(type); }

// The QP types at the two ends of a connection, given the type at either end.
constexpr ibv_qp_type requester_type(ibv_qp_type type) {
  return is_xrc(type) ? IBV_QPT_XRC_SEND : type;
}
constexpr ibv_qp_type responder_type(ibv_qp_type type) {
  return is_xrc(type) ? IBV_QPT_XRC_RECV : type;
}

// One bit for each ibv_wr_opcode.
constexpr uint64_t kAtomics = 1 << IBV_WR_ATOMIC_CMP_AND_SWP | 1 << IBV_WR_ATOMIC_FETCH_AND_ADD;
constexpr uint64_t kAnswered =
    1 << IBV_WR_RDMA_READ | kAtomics | 1 << newer::kWrFlush | 1 << IBV_WR_ATOMIC_WRITE;
constexpr uint64_t kWindowOpcodes = 1 << IBV_WR_LOCAL_INV | 1 << IBV_WR_BIND_MW;

constexpr uint64_t opcodes_of(ibv_qp_type type) {
  constexpr uint64_t kUd = 1 << IBV_WR_SEND | 1 << IBV_WR_SEND_WITH_IMM;
  constexpr uint64_t kUc =
      kUd | 1 << IBV_WR_RDMA_WRITE | 1 << IBV_WR_RDMA_WRITE_WITH_IMM | kWindowOpcodes;
  constexpr uint64_t kRc = kUc | kAnswered | 1 << IBV_WR_SEND_WITH_INV;
  // An XRC_RECV QP has no PD, so it can have no type 2 window to invalidate, and no MR to flush.
  constexpr uint64_t kXrc =
      kRc & ~uint64_t{1 << IBV_WR_SEND_WITH_INV | 1 << IBV_WR_LOCAL_INV | 1 << newer::kWrFlush};
  return type == IBV_QPT_RC         ? kRc
         : type == IBV_QPT_UC       ? kUc
         : type == IBV_QPT_UD       ? kUd
         : type == IBV_QPT_XRC_SEND ? kXrc
                                    : 0;
}

// The IBV_QP_EX_WITH_ flags of a set of opcodes. The older ones have the same bits.
constexpr uint64_t send_ops_flags_of(uint64_t opcodes) {
  return opcodes % (1 << IBV_WR_DRIVER1) | opcodes >> newer::kWrFlush << 11;
}
static_assert(send_ops_flags_of(1 << IBV_WR_SEND) == IBV_QP_EX_WITH_SEND &&
              send_ops_flags_of(1 << newer::kWrFlush) == newer::kQpExWithFlush &&
              send_ops_flags_of(1 << IBV_WR_ATOMIC_WRITE) == IBV_QP_EX_WITH_ATOMIC_WRITE);

constexpr std::array<uint8_t, 10> kOlderCompletions{
    IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,      IBV_WC_SEND,    IBV_WC_RDMA_READ,
    IBV_WC_COMP_SWAP,  IBV_WC_FETCH_ADD,  IBV_WC_LOCAL_INV, IBV_WC_BIND_MW, IBV_WC_SEND};

constexpr uint8_t completion_opcode(ibv_wr_opcode opcode) {
  if (opcode < kOlderCompletions.size()) [[likely]]
    return kOlderCompletions[opcode];
  return opcode == newer::kWrFlush ? newer::kWcFlush : IBV_WC_ATOMIC_WRITE;
}

constexpr bool is_send(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_SEND_WITH_INV;
}

// Binds and local invalidations send nothing to the peer.
constexpr bool is_local(ibv_wr_opcode opcode) { return kWindowOpcodes >> opcode & 1; }

constexpr bool is_write(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

constexpr bool has_immediate(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

constexpr bool is_atomic(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_ATOMIC_CMP_AND_SWP || opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
}

// Reads and atomics write to their local buffers.
constexpr bool is_fetch(ibv_wr_opcode opcode) {
  return opcode == IBV_WR_RDMA_READ || is_atomic(opcode);
}

// These opcodes get a response packet, and count against max_rd_atomic.
constexpr bool is_answered(ibv_wr_opcode opcode) { return kAnswered >> opcode & 1; }

// True if a WR keeps its remote address and rkey in `wr.atomic`, and not in `wr.rdma`.
constexpr bool has_atomic_fields(ibv_wr_opcode opcode) {
  return is_atomic(opcode) || opcode == newer::kWrFlush;
}
inline uint32_t rkey_of(const ibv_send_wr& wr) {
  return has_atomic_fields(wr.opcode) ? wr.wr.atomic.rkey : wr.wr.rdma.rkey;
}
inline uint64_t remote_address_of(const ibv_send_wr& wr) {
  return has_atomic_fields(wr.opcode) ? wr.wr.atomic.remote_addr : wr.wr.rdma.remote_addr;
}
inline void aim(ibv_send_wr& wr, uint64_t address, uint32_t rkey) {
  if (has_atomic_fields(wr.opcode)) {
    wr.wr.atomic = {.remote_addr = address, .rkey = rkey};
  } else {
    wr.wr.rdma = {address, rkey};
  }
}

}  // namespace hv
