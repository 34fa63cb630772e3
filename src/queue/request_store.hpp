// Copies of send WRs, with all that they point to, for WRs that outlive ibv_post_send.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <memory>

#include "os/address.hpp"

namespace hv::queue {

// The contents of an address handle. A waiting WR has a copy, since the program may destroy the
// handle first.
struct AddressVector : ibv_ah {
  os::Address source;
  os::Address destination;
  uint64_t device_digest;  // In an AH: the digest of `destination`, or 0 for any device.
  uint32_t flow_label;
  uint8_t hop_limit;
  uint8_t traffic_class;
  bool global;   // It has a GRH.
  bool roce_v1;  // The type of its source GID.
  bool by_wire;
};

// How many of its SGEs' bytes a WR uses. An atomic uses the first 8, as with mlx5 and rxe.
inline uint64_t total_length(const ibv_send_wr& wr) {
  uint64_t length = 0;
  for (int i = 0; i < wr.num_sge; ++i) length += wr.sg_list[i].length;
  const bool atomic =
      wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  return atomic && length > 8 ? 8 : length;
}

// IBV_SEND_INLINE means nothing on a WR that has no data to send.
inline bool is_inline(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) &&
         (wr.opcode < IBV_WR_RDMA_READ || wr.opcode == IBV_WR_SEND_WITH_INV ||
          wr.opcode == IBV_WR_ATOMIC_WRITE);
}

// The keys of a bind's window and MR; 0 for no MR. The program may destroy either before the bind
// runs, so a stored bind has a null `mw`, and keeps these keys in `wr.rdma`.
struct BindKeys {
  static BindKeys of(const ibv_send_wr& wr) {
    if (!wr.bind_mw.mw) return {wr.wr.rdma.rkey, static_cast<uint32_t>(wr.wr.rdma.remote_addr)};
    // A bind of no length need not name a region.
    const ibv_mw_bind_info& info = wr.bind_mw.bind_info;
    return {wr.bind_mw.mw->rkey, info.length > 0 && info.mr ? info.mr->lkey : 0};
  }

  uint32_t window;
  uint32_t region;
};

using Allocation = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;
using Allocator = std::function<Allocation(size_t)>;
Allocation allocate(size_t size);

// An array of stored WRs. Its owner's lock guards it.
class RequestStore {
 public:
  explicit RequestStore(const ibv_qp_cap& cap, bool datagram = false,
                        const Allocator& allocator = allocate);

  ibv_send_wr& request(uint32_t index) {
    return *reinterpret_cast<ibv_send_wr*>(&bytes_[index * stride_]);
  }
  // A stored WR's SGEs. An inline WR has one, which points at inline_data().
  ibv_sge* sges(uint32_t index) {
    return reinterpret_cast<ibv_sge*>(&bytes_[index * stride_ + sges_offset_]);
  }
  std::byte* inline_data(uint32_t index) { return reinterpret_cast<std::byte*>(sges(index) + 1); }

  // Copies a WR that fits the QP's capacities, with everything that it points to.
  void store(uint32_t index, const ibv_send_wr& wr);

 private:
  // Each stored WR is followed by its AddressVector, if it is a datagram, and then by its SGEs.
  bool datagram_;
  size_t sges_offset_;
  size_t stride_;
  Allocation bytes_;
};

}  // namespace hv::queue
