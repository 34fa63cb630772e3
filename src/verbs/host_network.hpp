// The IP addresses and interfaces of the host, which all of a process's devices share.
#pragma once

#include <mutex>

#include "base/devices.hpp"

namespace hv::verbs {

// A copy of the host's addresses, so that asking costs no system call. Devices keeps it up to date.
// Any thread may use it; `mutex_` is the last lock in the order.
class HostNetwork {
 public:
  void update(std::vector<os::InterfaceAddress> addresses);

  // True if the copy has the address.
  [[nodiscard]] bool knows(const os::Address& address) const;
  // Asks the kernel about an address that the copy lacks, since it may have just been added.
  [[nodiscard]] bool has(const os::Address& address) const;
  [[nodiscard]] os::InterfaceAddress interface_of(const os::Address& ours) const;
  // The largest path MTU that fits the interface of one of the host's addresses.
  [[nodiscard]] ibv_mtu mtu_at(const os::Address& ours) const;
  // The IP address at which a GID is reached.
  [[nodiscard]] os::Address address_of(const ibv_gid& gid) const;

 private:
  mutable std::mutex mutex_;
  std::vector<os::InterfaceAddress> addresses_;
};

}  // namespace hv::verbs
