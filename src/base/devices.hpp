// The devices that a process's settings ask for, described without opening any. The device list,
// the open devices and the sysfs tree are all made from this description.
#pragma once

#include "base/profile.hpp"
#include "base/settings.hpp"

namespace hv {

// The PCI domain of all our devices. Firmware numbers domains from 0, so this one is free.
constexpr unsigned kPciDomain = kVendorId & 0xffff;

constexpr const char* kDefaultDeviceName = "hostverbs0";

// An entry of a GID table.
struct Gid {
  os::Address value;    // What ibv_query_gid returns.
  os::Address address;  // The IP address of its traffic: `value`, but for link_local_gid().
  ibv_gid_type type;
  unsigned interface;  // The index of its netdev.

  bool operator==(const Gid&) const = default;
};

using GidTable = std::array<std::optional<Gid>, kGids>;

struct DeviceInfo {
  std::string name;
  uint32_t index;  // Its place in the device list, and the N of uverbsN.
  // Its only IP address; or, for a device that has all of the host's, the first of them.
  os::Address address;
  bool named;         // --device made it, so its QPs answer at `address` alone.
  bool interface_up;  // False while the address is unassigned, or its interface has no carrier.
  __be64 guid;
  uint16_t lid;  // 0 on Ethernet.
  GidTable gids;
  int numa_node;
  std::string pci_address;  // As in "6876:01:00.0".
  std::string pci_path;     // The PCI function's folder, below /sys/devices.
};

// There is always at least one device. `addresses` are the host's.
std::vector<DeviceInfo> describe_devices(
    const Settings& settings, const Profile& profile,
    const std::vector<os::InterfaceAddress>& addresses = os::assigned_addresses());

// The fe80:: GID of the device with this IP address. An adapter derives that GID from its MAC
// address, by which its peers then reach it. Here the GID holds the IPv4 address for that purpose,
// or a hash of the IPv6 address.
os::Address link_local_gid(const os::Address& address);

// The IP address at which a GID is reached. It undoes link_local_gid() for any IPv4 address, and
// for the IPv6 addresses among `addresses`. Every other GID is an IP address already.
os::Address address_of_gid(const os::Address& gid,
                           const std::vector<os::InterfaceAddress>& addresses);

}  // namespace hv
