// The device's one port: its attributes, its GIDs, and the addresses that it can name.
#pragma once

#include "base/fault.hpp"
#include "base/limits.hpp"
#include "base/profile.hpp"
#include "base/settings.hpp"
#include "queue/request_store.hpp"

namespace hv::verbs {

constexpr size_t kGrhSize = sizeof(ibv_grh);
constexpr Fault kNoGrh{Reason::kBadValue, "is_global", 0, 1};

void check_port(uint32_t port);

class Port {
 public:
  Port(const Settings& settings, const Profile& profile);

  [[nodiscard]] std::span<const os::InterfaceAddress> gids() const { return gids_; }
  [[nodiscard]] ibv_port_attr attributes(bool down) const;
  // That of GID 0's interface; and of another's.
  [[nodiscard]] ibv_mtu mtu() const { return mtu_; }
  [[nodiscard]] ibv_mtu mtu_at(const os::Address& ours) const;
  [[nodiscard]] os::InterfaceAddress interface_of(const os::Address& ours) const;
  // Refuses a path that no packet could take.
  void check_path(const queue::AddressVector& address, ibv_mtu mtu) const;

  // When the device was opened; and now.
  [[nodiscard]] bool had_address(const os::Address& address) const {
    return os::find_address(host_, address).has_value();
  }
  [[nodiscard]] bool on_this_host(const os::Address& address) const;
  // GID 127.0.0.1 stands for all of 127.0.0.0/8.
  [[nodiscard]] std::optional<uint8_t> gid_index(const os::Address& address) const;
  // The GID from which to reach an address, if there is a way.
  [[nodiscard]] std::optional<os::Address> source_for(const os::Address& destination) const;

  // Refuses what hardware would. Without a GRH the result means this host.
  [[nodiscard]] queue::AddressVector resolve(const ibv_ah_attr& attr) const;

  // The address of the sender of a datagram.
  [[nodiscard]] ibv_ah_attr reply_address(const ibv_wc& wc, const ibv_grh& grh) const;

 private:
  const Profile& profile_;
  std::vector<os::InterfaceAddress> host_;
  std::vector<os::InterfaceAddress> gids_;
  ibv_mtu mtu_;
};

// The 40 bytes in front of a received datagram: an IPv6 header, or 20 zeros and an IPv4 header.
std::array<std::byte, kGrhSize> datagram_header(const queue::AddressVector& address,
                                                uint32_t length, bool immediate);

}  // namespace hv::verbs
