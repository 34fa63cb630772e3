// Copies of send requests, with all that they point to.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <memory>

#include "os/address.hpp"

namespace hv::queue {

// What an address handle says. A waiting request has a copy, since the handle may go first.
struct AddressVector : ibv_ah {
  os::Address source;
  os::Address destination;
  uint32_t flow_label;
  uint8_t hop_limit;
  uint8_t traffic_class;
  bool global;  // It has a GRH.
  bool by_wire;
};

inline uint64_t total_length(const ibv_send_wr& wr) {
  uint64_t length = 0;
  for (int i = 0; i < wr.num_sge; ++i) length += wr.sg_list[i].length;
  return length;
}

// The flag means nothing on a request that has no data to send.
inline bool is_inline(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) &&
         (wr.opcode < IBV_WR_RDMA_READ || wr.opcode == IBV_WR_SEND_WITH_INV ||
          wr.opcode == IBV_WR_ATOMIC_WRITE);
}

using Allocation = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;
using Allocator = std::function<Allocation(size_t)>;
Allocation allocate(size_t size);

// Room for requests that outlive the call that made them.
class RequestStore {
 public:
  explicit RequestStore(const ibv_qp_cap& cap, bool datagram = false,
                        const Allocator& allocator = allocate);

  ibv_send_wr& request(uint32_t index) {
    return *reinterpret_cast<ibv_send_wr*>(&bytes_[index * stride_]);
  }
  // Room for the SGEs; or for one, which points at inline_data().
  ibv_sge* sges(uint32_t index) {
    return reinterpret_cast<ibv_sge*>(&bytes_[index * stride_ + sges_offset_]);
  }
  std::byte* inline_data(uint32_t index) { return reinterpret_cast<std::byte*>(sges(index) + 1); }

  // Copies a request that fits the capacities, with everything that it points to.
  void store(uint32_t index, const ibv_send_wr& wr);

 private:
  // Behind a request are copies of the objects that it names, which may go first: a datagram's
  // AddressVector, and then its SGEs; or, for a bind, which has no SGEs, these.
  struct Bound {
    ibv_mw mw;
    ibv_mr mr;
  };

  bool datagram_;
  size_t sges_offset_;
  size_t stride_;
  Allocation bytes_;
};

}  // namespace hv::queue
