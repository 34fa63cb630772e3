// The limits and behaviour of the devices that options can change.
#pragma once

#include <vector>

#include "base/limits.hpp"

namespace hv {

// What one index of a GID table holds.
struct GidSlot {
  enum class Kind : uint8_t {
    kEmpty,
    kLinkLocal,  // The fe80:: GID that a RoCE adapter derives from its MAC address.
    kIp,         // The device's IP address.
  };

  Kind kind;
  ibv_gid_type type;

  bool operator==(const GidSlot&) const = default;
};

// All of a process's devices have the same profile. It never changes while one is open.
struct Profile {
  uint32_t max_qp_wr = kMaxDepth;
  uint32_t max_sge = kMaxSge;
  uint32_t max_cqe = 1 << 20;
  uint32_t max_inline_data = kMaxInline;
  uint32_t max_inline_data_ud = kMaxInline;
  uint32_t max_qp_rd_atom = kMaxRdAtomic;
  uint32_t max_msg_sz = kMaxMessage;
  uint32_t qp_types = UINT32_MAX;  // One bit for each ibv_qp_type.
  bool atomics = true;
  bool needs_grh = false;
  bool infiniband = false;
  // The device reports the iWARP transport. A READ's response is then a tagged write, so the local
  // MR needs IBV_ACCESS_REMOTE_WRITE.
  bool iwarp = false;
  bool same_keys = false;  // An MR's rkey equals its lkey.
  // The start of the GID table. At least one slot is of Kind::kIp.
  std::vector<GidSlot> gids{{GidSlot::Kind::kIp, IBV_GID_TYPE_ROCE_V2}};

  [[nodiscard]] bool has_xrc() const { return qp_types >> IBV_QPT_XRC_SEND & 1; }

  // False gives queues exactly the capacities that were asked for, which is all that verbs promise.
  bool rounds_up_caps = true;
  // False makes a WR to a dead process wait out its retries, as it would on a network.
  bool fails_fast_on_dead_peer = true;
  // True keeps peers out of this process's memory, so every request arrives as packets, which an
  // injected fault can drop or delay.
  bool packets_only = false;
};

}  // namespace hv
