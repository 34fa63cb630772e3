#include "os/address.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <limits>
#include <memory>
#include <sstream>

#include "os/fd.hpp"

namespace hv::os {
namespace {

constexpr std::array<uint8_t, 12> kV4Prefix{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};

// As if_nametoindex(), which would make a socket for each name.
unsigned index_of(const Fd& any_socket, std::string_view name) {
  ifreq request{};
  name.copy(request.ifr_name, sizeof request.ifr_name - 1);
  return ioctl(any_socket.get(), SIOCGIFINDEX, &request) == 0 ? request.ifr_ifindex : 0;
}

// The interface of the IPv4 default route with the lowest metric, or 0. Without /proc, as in a
// chroot, it is taken to be the first that has an IPv4 address other than loopback.
unsigned default_interface(const Fd& any_socket, const std::vector<InterfaceAddress>& addresses) {
  const std::unique_ptr<FILE, int (*)(FILE*)> routes(std::fopen("/proc/net/route", "re"),
                                                     std::fclose);
  if (!routes) {
    const auto first = std::ranges::find_if(addresses, [](const InterfaceAddress& entry) {
      return entry.up && entry.address.is_v4() && !entry.address.is_loopback();
    });
    return first == addresses.end() ? 0 : first->interface;
  }
  unsigned best = 0;
  auto best_metric = std::numeric_limits<uint64_t>::max();
  for (std::array<char, 256> line{}; std::fgets(line.data(), line.size(), routes.get());) {
    std::string name;
    std::string unused;
    std::string mask;
    uint64_t metric = 0;
    std::istringstream fields(line.data());
    fields >> name >> unused >> unused >> unused >> unused >> unused >> metric >> mask;
    if (fields && mask == "00000000" && metric < best_metric) {
      best = index_of(any_socket, name);
      best_metric = metric;
    }
  }
  return best;
}

}  // namespace

std::optional<Address> Address::parse(std::string_view text) {
  const std::string terminated(text);
  if (in_addr v4{}; inet_pton(AF_INET, terminated.c_str(), &v4) == 1) return from_v4(v4.s_addr);
  if (Address v6; inet_pton(AF_INET6, terminated.c_str(), v6.bytes.data()) == 1) return v6;
  return std::nullopt;
}

std::optional<Address> Address::from(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  if (address->sa_family == AF_INET) {
    return from_v4(reinterpret_cast<const sockaddr_in*>(address)->sin_addr.s_addr);
  }
  if (address->sa_family != AF_INET6) return std::nullopt;
  Address v6;
  std::memcpy(v6.bytes.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
  return v6;
}

Address Address::from_v4(uint32_t network_order) {
  Address address;
  std::ranges::copy(kV4Prefix, address.bytes.begin());
  std::memcpy(&address.bytes[kV4Prefix.size()], &network_order, sizeof network_order);
  return address;
}

uint32_t Address::v4() const { return std::bit_cast<std::array<uint32_t, 4>>(bytes)[3]; }

Address Address::loopback() { return from_v4(htonl(INADDR_LOOPBACK)); }

Address Address::loopback_of_family() const {
  return is_v4() ? loopback() : std::bit_cast<Address>(in6addr_loopback);
}

sockaddr_storage Address::with_port(uint16_t port, int family) const {
  const sockaddr_in four{AF_INET, 0, {v4()}};
  const sockaddr_in6 six{AF_INET6, 0, 0, std::bit_cast<in6_addr>(bytes)};
  return os::with_port(is_v4() && family != AF_INET6 ? reinterpret_cast<const sockaddr*>(&four)
                                                     : reinterpret_cast<const sockaddr*>(&six),
                       port);
}

// sockaddr_in and sockaddr_in6 have the port at the same offset.
uint16_t port_of(const sockaddr* address) {
  uint16_t port = 0;
  std::memcpy(&port, reinterpret_cast<const char*>(address) + offsetof(sockaddr_in, sin_port), 2);
  return ntohs(port);
}

sockaddr_storage with_port(const sockaddr* address, uint16_t port) {
  sockaddr_storage copy{};
  std::memcpy(&copy, address,
              address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6));
  port = htons(port);
  std::memcpy(reinterpret_cast<char*>(&copy) + offsetof(sockaddr_in, sin_port), &port, 2);
  return copy;
}

unsigned scope_of(const sockaddr* address) {
  if (!Address::from(address).value_or(Address()).is_link_local()) return 0;
  return reinterpret_cast<const sockaddr_in6*>(address)->sin6_scope_id;
}

bool Address::is_v4() const {
  return std::equal(kV4Prefix.begin(), kV4Prefix.end(), bytes.begin());
}

bool Address::is_loopback() const {
  return is_v4() ? bytes[12] == IN_LOOPBACKNET
                 : std::memcmp(bytes.data(), &in6addr_loopback, 16) == 0;
}

bool Address::is_link_local() const { return bytes[0] == 0xfe && (bytes[1] & 0xc0) == 0x80; }

bool Address::is_multicast() const {
  return is_v4() ? (bytes[12] & 0xf0) == 0xe0 : bytes[0] == 0xff;
}

bool Address::is_unspecified() const { return *this == Address{} || *this == from_v4(0); }

std::string Address::text() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  return is_v4() ? inet_ntop(AF_INET, &bytes[12], buffer.data(), buffer.size())
                 : inet_ntop(AF_INET6, bytes.data(), buffer.data(), buffer.size());
}

sockaddr_storage InterfaceAddress::name_of(const Address& host, uint16_t port, int family) const {
  sockaddr_storage name = host.with_port(port, family);
  if (host.is_link_local()) {
    std::memcpy(reinterpret_cast<char*>(&name) + offsetof(sockaddr_in6, sin6_scope_id), &interface,
                sizeof interface);
  }
  return name;
}

std::vector<InterfaceAddress> assigned_addresses(bool* complete) {
  // IFF_LOWER_UP, which <net/if.h> lacks. IFF_RUNNING follows it only after up to a second.
  constexpr unsigned kLowerUp = 1 << 16;
  std::vector<InterfaceAddress> found;
  ifaddrs* list = nullptr;
  const bool listed = getifaddrs(&list) == 0;
  const Fd any_socket(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (listed) {
    const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      const auto address = Address::from(entry->ifa_addr);
      if (!address) continue;
      const bool always = *address == Address::loopback();
      found.push_back({*address, index_of(any_socket, entry->ifa_name),
                       always || (entry->ifa_flags & IFF_UP) != 0,
                       always || (entry->ifa_flags & kLowerUp) != 0});
    }
  }
  if (complete)
    *complete = listed && std::ranges::count(found, 0U, &InterfaceAddress::interface) == 0;
  // Shared memory needs no interface, so 127.0.0.1 works even where loopback is down.
  if (std::ranges::count(found, Address::loopback(), &InterfaceAddress::address) == 0) {
    found.push_back({Address::loopback(), index_of(any_socket, "lo")});
  }

  const unsigned routed = default_interface(any_socket, found);
  auto first = std::ranges::find_if(found, [&](const InterfaceAddress& entry) {
    return routed != 0 && entry.interface == routed && entry.address.is_v4();
  });
  if (first == found.end()) {
    first = std::ranges::find(found, Address::loopback(), &InterfaceAddress::address);
  }
  std::rotate(found.begin(), first, first + 1);
  return found;
}

std::vector<InterfaceAddress> host_addresses() {
  std::vector<InterfaceAddress> found = assigned_addresses();
  std::erase_if(found, [](const InterfaceAddress& entry) { return !entry.up; });
  return found;
}

std::optional<InterfaceAddress> find_address(const std::vector<InterfaceAddress>& addresses,
                                             const Address& address) {
  constexpr uint32_t kLoopbackBroadcast = 0x7fffffff;
  const bool like_loopback =
      address.is_v4() && address.is_loopback() && ntohl(address.v4()) != kLoopbackBroadcast;
  const Address wanted = like_loopback ? Address::loopback() : address;
  const auto found = std::ranges::find(addresses, wanted, &InterfaceAddress::address);
  if (found == addresses.end()) return std::nullopt;
  return InterfaceAddress{address, found->interface, found->up, found->carrier};
}

std::optional<Address> routed_source(const Address& destination) {
  sockaddr_storage name = destination.with_port(1);
  auto* generic = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof name;
  const Fd probe(socket(name.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), generic, size) != 0 || getsockname(probe.get(), generic, &size) != 0) {
    return std::nullopt;
  }
  return Address::from(generic);
}

unsigned interface_mtu(unsigned interface) {
  ifreq request{};
  const Fd any(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  return if_indextoname(interface, request.ifr_name) && ioctl(any.get(), SIOCGIFMTU, &request) == 0
             ? request.ifr_mtu
             : 0;
}

}  // namespace hv::os
