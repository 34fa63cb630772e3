// Which requests each type of QP sends.
#pragma once

#include <infiniband/verbs.h>

#include <array>

namespace hv::device {

// One bit for each ibv_wr_opcode, which is also that opcode's IBV_QP_EX_WITH_ flag.
constexpr uint64_t opcodes_of(ibv_qp_type type) {
  constexpr uint64_t kSends = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
  constexpr uint64_t kWrites = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
  constexpr uint64_t kFetches = IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
                                IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
  return kSends | (type != IBV_QPT_UD ? kWrites : 0) | (type == IBV_QPT_RC ? kFetches : 0);
}
static_assert(IBV_QP_EX_WITH_SEND == 1 << IBV_WR_SEND &&
              IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD == 1 << IBV_WR_ATOMIC_FETCH_AND_ADD);

// By ibv_wr_opcode.
constexpr std::array<uint8_t, 7> kCompletionOpcodes{
    IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,      IBV_WC_SEND,
    IBV_WC_RDMA_READ,  IBV_WC_COMP_SWAP,  IBV_WC_FETCH_ADD,
};

}  // namespace hv::device
