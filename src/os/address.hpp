// IP addresses, in the form that a RoCEv2 GID has.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hv::os {

// An IPv6 address, or an IPv4 address as ::ffff:a.b.c.d.
struct Address {
  std::array<uint8_t, 16> bytes{};

  static std::optional<Address> parse(std::string_view text);
  static std::optional<Address> from(const sockaddr* address);
  static Address loopback();

  [[nodiscard]] bool is_v4() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_link_local() const;
  [[nodiscard]] bool is_multicast() const;
  [[nodiscard]] bool is_unspecified() const;
  [[nodiscard]] std::string text() const;

  bool operator==(const Address&) const = default;
};

struct InterfaceAddress {
  Address address;
  unsigned interface = 0;
};

// The addresses of all interfaces that are up. The first is the IPv4 address of the default route,
// or 127.0.0.1 without one.
std::vector<InterfaceAddress> host_addresses();

// The entry for `address` among `addresses`. All of 127.0.0.0/8 counts as the loopback interface's.
std::optional<InterfaceAddress> find_address(const std::vector<InterfaceAddress>& addresses,
                                             const Address& address);

}  // namespace hv::os
