#include "base/devices.hpp"

#include <endian.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

#include "os/format.hpp"

namespace hv {
namespace {

// The first 12 bytes of link_local_gid(): fe80::/64, and kVendorId as in a modified EUI-64.
constexpr std::array<uint8_t, 12> kLinkLocalPrefix{0xfe, 0x80, 0, 0,    0,    0,
                                                   0,    0,    0, 0x68, 0x76, 0xff};
// An IPv6 address's GID has this as its twelfth byte instead.
constexpr uint8_t kHashedMark = 0xfe;

// A locally administered EUI-64, the same in all processes of a host that use the same address.
__be64 guid_of(const std::optional<os::Address>& address) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string key = host.data() + (address ? "/" + address->text() : "");
  return htobe64(uint64_t{0x02} << 56 | std::hash<std::string>{}(key) >> 8);
}

size_t count_numa_nodes(size_t most) {
  size_t count = 1;
  while (count < most &&
         access(os::format("/sys/devices/system/node/node{}", count).c_str(), F_OK) == 0) {
    ++count;
  }
  return count;
}

// The profile lays out the entries of the first address. Each further address follows, once for
// each type that the first has, for as long as there is room.
GidTable gid_table(const Profile& profile, const std::vector<os::InterfaceAddress>& addresses) {
  GidTable table;
  size_t index = 0;
  for (const os::InterfaceAddress& entry : addresses) {
    const bool first = &entry == &addresses.front();
    for (const auto& [kind, type] : profile.gids) {
      if (index == table.size() || (!first && kind != GidSlot::Kind::kIp)) continue;
      const bool derived = kind == GidSlot::Kind::kLinkLocal;
      if (kind != GidSlot::Kind::kEmpty) {
        table[index] = Gid{derived ? link_local_gid(entry.address) : entry.address, entry.address,
                           type, entry.interface};
      }
      ++index;
    }
  }
  return table;
}

// Without `only`, the device has the addresses of all interfaces that are up.
DeviceInfo describe(const std::optional<os::Address>& only, const Profile& profile,
                    const std::vector<os::InterfaceAddress>& addresses) {
  std::vector<os::InterfaceAddress> own;
  if (!only) {
    std::ranges::copy_if(addresses, std::back_inserter(own), &os::InterfaceAddress::up);
  } else if (const auto found = os::find_address(addresses, *only)) {
    own.push_back(*found);
  }
  return {.name = kDefaultDeviceName,
          .address = only ? *only : own.front().address,
          .interface_up = !only || (!own.empty() && own.front().carrier),
          .guid = guid_of(only),
          .gids = gid_table(profile, own)};
}

}  // namespace

std::vector<DeviceInfo> describe_devices(const Settings& settings, const Profile& profile,
                                         const std::vector<os::InterfaceAddress>& addresses) {
  std::vector<DeviceInfo> devices;
  for (const auto& [name, address] : settings.devices) {
    DeviceInfo& device = devices.emplace_back(describe(address, profile, addresses));
    device.name = name;
    device.named = true;
  }
  if (devices.empty()) devices.push_back(describe(settings.address, profile, addresses));
  // As in a server, each NUMA node has an equal run of the adapters.
  const size_t nodes = count_numa_nodes(devices.size());
  for (uint32_t index = 0; index < devices.size(); ++index) {
    DeviceInfo& device = devices[index];
    device.index = index;
    device.lid = static_cast<uint16_t>(profile.infiniband ? index + 1 : 0);
    device.numa_node = static_cast<int>(index * nodes / devices.size());
    const std::string bus = os::format("{:04x}:{:02x}", kPciDomain, index + 1);
    device.pci_address = bus + ":00.0";
    device.pci_path = os::format("/sys/devices/pci{}/{}", bus, device.pci_address);
  }
  return devices;
}

os::Address link_local_gid(const os::Address& address) {
  os::Address gid = address;
  if (!address.is_v4()) {
    const uint64_t digest = address.digest();
    gid = os::Address::from_v4(static_cast<uint32_t>(digest ^ digest >> 32));
  }
  std::ranges::copy(kLinkLocalPrefix, gid.bytes.begin());
  if (!address.is_v4()) gid.bytes[kLinkLocalPrefix.size() - 1] = kHashedMark;
  return gid;
}

os::Address address_of_gid(const os::Address& gid,
                           const std::vector<os::InterfaceAddress>& addresses) {
  if (!gid.is_link_local()) return gid;
  if (const auto embedded = os::Address::from_v4(gid.v4()); link_local_gid(embedded) == gid) {
    return embedded;
  }
  for (const os::InterfaceAddress& entry : addresses) {
    if (link_local_gid(entry.address) == gid) return entry.address;
  }
  return gid;
}

}  // namespace hv
