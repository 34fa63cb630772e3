#include "fabric/cluster/network.hpp"

#include <linux/if.h>
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/link/veth.h>
#include <netlink/route/neighbour.h>
#include <unistd.h>

#include <fstream>

namespace hv::cluster {
namespace {

// Jumbo frames give a port the largest MTU of verbs, 4,096 bytes.
constexpr unsigned kRailMtu = 9000;

using NetlinkLink = std::unique_ptr<rtnl_link, void (*)(rtnl_link*)>;
using NetlinkAddress = std::unique_ptr<nl_addr, void (*)(nl_addr*)>;

void check(int result, std::string_view step) {
  if (result >= 0) return;
  const char* remedy =
      result == -NLE_OPNOTSUPP ? "; load the kernel's modules: sudo modprobe -a bridge veth" : "";
  throw std::runtime_error(
      os::format("cannot make the cluster: {}: {}{}", step, nl_geterror(result), remedy));
}

template <class Object>
std::unique_ptr<Object, void (*)(Object*)> owned(Object* object, void (*release)(Object*)) {
  if (object == nullptr) throw std::bad_alloc();
  return {object, release};
}

Netlink open_netlink() {
  Netlink socket = owned(nl_socket_alloc(), nl_socket_free);
  check(nl_connect(socket.get(), NETLINK_ROUTE), "opening a netlink socket");
  return socket;
}

NetlinkAddress parse_address(const std::string& text, int family) {
  nl_addr* address = nullptr;
  check(nl_addr_parse(text.c_str(), family, &address), text);
  return owned(address, nl_addr_put);
}

// Locally administered, and followed by the bytes of the IP address.
NetlinkAddress mac_address(int host, int network) {
  return parse_address(os::format("02:00:0a:{:02x}:00:{:02x}", network, host), AF_LLC);
}

NetlinkLink find_link(const Netlink& socket, const std::string& name) {
  rtnl_link* link = nullptr;
  check(rtnl_link_get_kernel(socket.get(), 0, name.c_str(), &link), "looking up " + name);
  return owned(link, rtnl_link_put);
}

// Returns the interface's index.
int set_up(const Netlink& socket, const std::string& name) {
  const NetlinkLink link = find_link(socket, name);
  const NetlinkLink change = owned(rtnl_link_alloc(), rtnl_link_put);
  rtnl_link_set_flags(change.get(), IFF_UP);
  check(rtnl_link_change(socket.get(), link.get(), change.get(), 0), "setting up " + name);
  return rtnl_link_get_ifindex(link.get());
}

// The kernel notices a carrier in a work queue, and drops the interface's packets until then.
void await_running(const Netlink& socket, const std::string& name) {
  constexpr int kTries = 100'000;
  for (int tries = 0; (rtnl_link_get_flags(find_link(socket, name).get()) & IFF_RUNNING) == 0;) {
    if (++tries == kTries) check(-NLE_AGAIN, "waiting for the carrier of " + name);
    usleep(100);
  }
}

// For the interfaces that are made later in this namespace. A kernel may lack either file.
void set_interface_defaults() {
  // IPv6 would flood the bridges with its start-up, and add addresses a second later.
  std::ofstream("/proc/sys/net/ipv6/conf/default/disable_ipv6") << 1;
  // A strict filter, inherited from the machine, would drop what one rail sends to another.
  for (const char* scope : {"all", "default"}) {
    std::ofstream(os::format("/proc/sys/net/ipv4/conf/{}/rp_filter", scope)) << 0;
  }
}

std::string port_name(int host, int network) { return os::format("n{}h{}", network, host); }

// One end is a port of `bridge`, and the other is in this process's network namespace.
void add_veth_pair(const Netlink& socket, int bridge, int host, int network) {
  const NetlinkLink port = owned(rtnl_link_veth_alloc(), rtnl_link_put);
  const NetlinkLink peer = owned(rtnl_link_veth_get_peer(port.get()), rtnl_link_put);
  rtnl_link_set_name(port.get(), port_name(host, network).c_str());
  rtnl_link_set_master(port.get(), bridge);
  rtnl_link_set_flags(port.get(), IFF_UP);
  rtnl_link_set_name(peer.get(), interface_name(network).c_str());
  rtnl_link_set_addr(peer.get(), mac_address(host, network).get());
  rtnl_link_set_ns_pid(peer.get(), getpid());
  if (network != 0) {
    for (rtnl_link* end : {port.get(), peer.get()}) rtnl_link_set_mtu(end, kRailMtu);
  }
  check(rtnl_link_add(socket.get(), port.get(), NLM_F_CREATE | NLM_F_EXCL), "adding a veth pair");
}

void add_address(const Netlink& socket, int interface, int host, int network) {
  const auto address = owned(rtnl_addr_alloc(), rtnl_addr_put);
  const NetlinkAddress local = parse_address(ip_address(host, network) + "/24", AF_INET);
  rtnl_addr_set_ifindex(address.get(), interface);
  check(rtnl_addr_set_local(address.get(), local.get()), "setting an address");
  check(rtnl_addr_add(socket.get(), address.get(), 0), "adding an address");
}

// All namespaces share one ARP cache, of 1,024 entries by default, which 20 hosts with two rails
// would overflow. Permanent entries do not count against that limit.
void add_neighbour(const Netlink& socket, int interface, int host, int network) {
  const auto neighbour = owned(rtnl_neigh_alloc(), rtnl_neigh_put);
  const NetlinkAddress address = parse_address(ip_address(host, network), AF_INET);
  rtnl_neigh_set_ifindex(neighbour.get(), interface);
  rtnl_neigh_set_lladdr(neighbour.get(), mac_address(host, network).get());
  rtnl_neigh_set_state(neighbour.get(), NUD_PERMANENT);
  check(rtnl_neigh_set_dst(neighbour.get(), address.get()), "setting a neighbour");
  check(rtnl_neigh_add(socket.get(), neighbour.get(), NLM_F_CREATE), "adding a neighbour");
}

}  // namespace

Switch::Switch(Topology topology) : topology_(topology), socket_(open_netlink()) {
  set_interface_defaults();
  for (int network = 0; network <= topology.rails; ++network) {
    const std::string name = interface_name(network);
    const NetlinkLink bridge = owned(rtnl_link_alloc(), rtnl_link_put);
    rtnl_link_set_name(bridge.get(), name.c_str());
    check(rtnl_link_set_type(bridge.get(), "bridge"), "describing a bridge");
    check(rtnl_link_add(socket_.get(), bridge.get(), NLM_F_CREATE | NLM_F_EXCL), "adding a bridge");
    bridges_.push_back(set_up(socket_, name));
  }
}

void Switch::connect(int host) const {
  const Netlink in_host = open_netlink();
  set_interface_defaults();
  set_up(in_host, "lo");
  for (int network = 0; network <= topology_.rails; ++network) {
    add_veth_pair(socket_, bridges_[network], host, network);
    const int interface = set_up(in_host, interface_name(network));
    add_address(in_host, interface, host, network);
    await_running(in_host, interface_name(network));
    await_running(socket_, port_name(host, network));
    for (int peer = 1; peer <= topology_.hosts; ++peer) {
      if (peer != host) add_neighbour(in_host, interface, peer, network);
    }
  }
}

}  // namespace hv::cluster
