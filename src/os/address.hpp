// IP addresses, in 16 bytes whatever their family.
#pragma once

#include <sys/socket.h>

#include <array>
#include <bit>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace hv::os {

// An IPv6 address, or an IPv4 address as ::ffff:a.b.c.d.
struct Address {
  std::array<uint8_t, 16> bytes{};

  static std::optional<Address> parse(std::string_view text);
  static std::optional<Address> from(const sockaddr* address);
  static Address from_v4(uint32_t network_order);
  static Address loopback();

  [[nodiscard]] uint32_t v4() const;
  // The unspecified address of this address's family.
  [[nodiscard]] Address wildcard() const { return is_v4() ? from_v4(0) : Address(); }
  [[nodiscard]] Address loopback_of_family() const;
  // A socket address. With AF_INET6, an IPv4 address keeps its mapped form.
  [[nodiscard]] sockaddr_storage with_port(uint16_t port, int family = AF_UNSPEC) const;

  [[nodiscard]] bool is_v4() const;
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_link_local() const;
  [[nodiscard]] bool is_multicast() const;
  [[nodiscard]] bool is_unspecified() const;
  [[nodiscard]] std::string text() const;
  // One word by which to compare addresses in shared memory. No two IPv4 addresses, and no two
  // addresses of one IPv6 subnet, have the same digest.
  [[nodiscard]] uint64_t digest() const {
    const auto words = std::bit_cast<std::array<uint64_t, 2>>(bytes);
    return words[0] * 0x9e3779b97f4a7c15 + words[1];
  }

  auto operator<=>(const Address&) const = default;  // NOLINT(modernize-use-nullptr): its own 0.
};

// port_of(), with_port() and scope_of() take an AF_INET or AF_INET6 address.
uint16_t port_of(const sockaddr* address);
sockaddr_storage with_port(const sockaddr* address, uint16_t port);
// The interface that a link-local address names, or 0.
unsigned scope_of(const sockaddr* address);

// An address of this host, with the index and the state of its interface.
struct InterfaceAddress {
  // The socket address of `host` and `port`. If `host` is link-local, this interface is its scope.
  [[nodiscard]] sockaddr_storage name_of(const Address& host, uint16_t port,
                                         int family = AF_UNSPEC) const;

  Address address;
  unsigned interface = 0;
  bool up = true;       // The administrator has enabled the interface.
  bool carrier = true;  // The interface is up, and so is its physical link.
};

// As host_addresses(), with the addresses of the interfaces that are down. `complete` becomes false
// if the kernel could not be asked, as in a process that has no free descriptor.
std::vector<InterfaceAddress> assigned_addresses(bool* complete = nullptr);

// The addresses of all interfaces that are up. The first is the IPv4 address of the default route,
// or 127.0.0.1 without one.
std::vector<InterfaceAddress> host_addresses();

// The entry for `address` among `addresses`. All of 127.0.0.0/8 counts as the loopback interface's,
// but for its broadcast address.
std::optional<InterfaceAddress> find_address(const std::vector<InterfaceAddress>& addresses,
                                             const Address& address);

// The source address that the routing table picks for a destination. No packet is sent.
std::optional<Address> routed_source(const Address& destination);
// The interface's MTU in bytes, or 0 if the interface is unknown.
unsigned interface_mtu(unsigned interface);

}  // namespace hv::os
