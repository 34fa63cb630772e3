// A device's one port: its attributes, its GID table, and the address vectors made from them.
#pragma once

#include "base/fault.hpp"
#include "os/atomic.hpp"
#include "queue/request_store.hpp"
#include "verbs/host_network.hpp"

namespace hv::verbs {

constexpr size_t kGrhSize = sizeof(ibv_grh);
constexpr Fault kNoGrh{Reason::kBadValue, "is_global", 0, 1};
// RoCE v1 has no IP header, so no UDP socket can carry it.
constexpr Fault kRoceV1{Reason::kNoRoute, "another host, from a RoCE v1 GID"};

// The width and speed that Port::attributes() gives, as sysfs spells them.
constexpr const char* kPortRate = "100 Gb/sec (4X EDR)";

void check_port(uint32_t port);

// Any thread may use a Port. `mutex_` guards the GID table, and is the last lock in the order.
class Port {
 public:
  // `devices` are all of the process's, and `info` is this port's.
  Port(const DeviceInfo& info, std::span<const DeviceInfo> devices, const Profile& profile,
       const HostNetwork& host);

  [[nodiscard]] ibv_port_attr attributes(bool down) const;
  [[nodiscard]] ibv_mtu mtu() const { return mtu_; }
  [[nodiscard]] GidTable gids() const;
  // The distinct IP addresses of the GID table, in its order.
  [[nodiscard]] std::vector<os::Address> addresses() const;
  // The index of an IP address's GID; of its RoCE v2 GID, if there are two.
  [[nodiscard]] std::optional<uint8_t> gid_index(const os::Address& address) const;

  // Takes over the GIDs and the MTU of a newer description. True if the GID table has changed.
  bool update(const DeviceInfo& info);

  // Refuses what hardware would. Without a GRH, the destination is the device with that LID, or
  // else this device.
  [[nodiscard]] queue::AddressVector resolve(const ibv_ah_attr& attr) const;
  // Refuses a path on the wire that no packet could take.
  void check_path(const queue::AddressVector& address, ibv_mtu mtu) const;
  // The address of the sender of a datagram.
  [[nodiscard]] ibv_ah_attr reply_address(const ibv_wc& wc, const ibv_grh& grh) const;

 private:
  const Profile& profile_;
  const HostNetwork& host_;
  const std::span<const DeviceInfo> devices_;
  const uint16_t lid_;
  const bool named_;
  os::Relaxed<ibv_mtu> mtu_;

  mutable std::mutex mutex_;
  os::Address address_;  // DeviceInfo::address.
  GidTable gids_;
};

// The 40 bytes in front of a received datagram: an IPv6 header, or 20 zeros and an IPv4 header.
std::array<std::byte, kGrhSize> datagram_header(const queue::AddressVector& address,
                                                uint32_t length, bool immediate);

}  // namespace hv::verbs
