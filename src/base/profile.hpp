// The limits and behaviour of the device that options can change.
#pragma once

#include "base/limits.hpp"

namespace hv {

struct Profile {
  uint32_t max_qp_wr = kMaxDepth;
  uint32_t max_sge = kMaxSge;
  uint32_t max_cqe = 1 << 20;
  uint32_t max_inline_data = kMaxInline;
  uint32_t max_inline_data_ud = kMaxInline;
  uint32_t max_qp_rd_atom = kMaxRdAtomic;
  uint32_t qp_types = UINT32_MAX;  // One bit for each ibv_qp_type.
  bool atomics = true;
  bool needs_grh = false;
  bool infiniband = false;

  [[nodiscard]] bool has_xrc() const { return qp_types >> IBV_QPT_XRC_SEND & 1; }

  // False gives queues exactly the capacities that were asked for, which is all that verbs promise.
  bool rounds_up_caps = true;
  // False makes a WR to a dead process wait out its retries, as it would on a network.
  bool fails_fast_on_dead_peer = true;
  // No peer touches our memory, so all that they ask passes through our own code.
  bool packets_only = false;
};

}  // namespace hv
