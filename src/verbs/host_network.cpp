#include "verbs/host_network.hpp"

namespace hv::verbs {

void HostNetwork::update(std::vector<os::InterfaceAddress> addresses) {
  const std::lock_guard held(mutex_);
  addresses_.swap(addresses);
}

bool HostNetwork::knows(const os::Address& address) const {
  const std::lock_guard held(mutex_);
  return os::find_address(addresses_, address).has_value();
}

bool HostNetwork::has(const os::Address& address) const {
  return knows(address) || os::find_address(os::assigned_addresses(), address);
}

os::InterfaceAddress HostNetwork::interface_of(const os::Address& ours) const {
  const std::lock_guard held(mutex_);
  return os::find_address(addresses_, ours).value_or(os::InterfaceAddress{ours});
}

ibv_mtu HostNetwork::mtu_at(const os::Address& ours) const {
  constexpr unsigned kHeaders = 96;  // What Linux allows for RoCE's headers.
  const unsigned room = os::interface_mtu(interface_of(ours).interface);
  unsigned mtu = kLargestMtu;
  while (room != 0 && mtu > IBV_MTU_256 && mtu_bytes(mtu) + kHeaders > room) --mtu;
  return static_cast<ibv_mtu>(mtu);
}

os::Address HostNetwork::address_of(const ibv_gid& gid) const {
  const std::lock_guard held(mutex_);
  return address_of_gid(std::bit_cast<os::Address>(gid), addresses_);
}

}  // namespace hv::verbs
