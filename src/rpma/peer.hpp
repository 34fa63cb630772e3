// A device with its protection domain, and the addresses that lead to one.
#pragma once

#include "rpma/owned.hpp"

namespace hostverbs::internal {

// A PD, and its device's attributes. It never changes, so it needs no lock.
struct Domain {
  explicit Domain(ibv_context* device);

  [[nodiscard]] bool can(uint64_t capability) const {
    return (attributes.device_cap_flags_ex & capability) != 0;
  }
  // The access that memory needs for a read to land in it.
  [[nodiscard]] unsigned read_destination_access() const;
  // How many SGEs to ask the device for.
  [[nodiscard]] static uint32_t pieces(uint32_t wanted, int device_limit);

  const ibv_device_attr_ex attributes;
  const Owned<ibv_pd> pd;
};

inline constexpr uint32_t kMaxPieces = 32;

// Without a channel, the id's calls block until they have finished.
Owned<rdma_cm_id> bound_id(rdma_event_channel* channel, const std::string& address,
                           const char* port);
Owned<rdma_cm_id> resolved_id(const std::string& address, const char* port, Timeout timeout);
Owned<rdma_cm_id> routed_id(const std::string& address, const char* port, Timeout timeout);

}  // namespace hostverbs::internal
