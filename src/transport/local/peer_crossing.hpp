// What lies between this process and a mapped peer. The requester plays both adapters, so it
// applies the link settings of both runs.
#pragma once

#include "transport/local/peer.hpp"
#include "verbs/qp.hpp"

namespace hv::transport {

// False if no link between the two processes can be impaired or down.
inline bool may_be_impaired(const verbs::Driver& driver, Peer& peer) {
  return driver.links.page()->is_impaired() || peer.page().is_impaired() ||
         driver.shared.links.any_interface_down || peer.side().shared.links.any_interface_down;
}

// For the traffic from `qp` to the peer's QP `qpn`.
inline fabric::Crossing crossing_to(const verbs::Qp& qp, const queue::AddressVector& address,
                                    Peer& peer, uint32_t qpn) {
  const shm::SegmentHeader& theirs = peer.side().shared;
  const shm::LinkStatus::DeviceEntry& target =
      theirs.links.device(theirs.qps[index_of(qpn)].device);
  const os::Address destination =
      address.destination.is_multicast() ? target.load_address() : address.destination;
  fabric::Crossing crossing({&*qp.driver().links.page(), address.source},
                            {&peer.page(), destination});
  if (target.interface_down) crossing.blocked = fabric::kPeerPortDown;
  if (qp.device().is_down_for(verbs::DownCause::kInterface))
    crossing.blocked = fabric::kOwnPortDown;
  return crossing;
}

}  // namespace hv::transport
