#include "verbs/port.hpp"

#include <endian.h>
#include <netinet/ip.h>

#include <algorithm>
#include <bit>

namespace hv::verbs {
namespace {

struct Ipv4Grh {
  std::array<uint8_t, kGrhSize - sizeof(iphdr)> unused;
  iphdr ip;
};

}  // namespace

ibv_port_attr Port::attributes(bool down) const {
  const uint16_t lid = profile_.infiniband ? kLid : 0;
  return {
      .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .max_mtu = kLargestMtu,
      .active_mtu = mtu_,
      .gid_tbl_len = kGids,
      .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
      .max_msg_sz = kMaxMessage,
      .pkey_tbl_len = 1,
      .lid = lid,
      .sm_lid = lid,
      .max_vl_num = 1,
      .active_width = 2,   // Four lanes
      .active_speed = 32,  // of 25 Gb/s. Programs only rank devices by it.
      .phys_state = static_cast<uint8_t>(down ? 3 : 5),  // Disabled, or link up.
      .link_layer = static_cast<uint8_t>(lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET),
      .flags = static_cast<uint8_t>(lid ? 0 : IBV_QPF_GRH_REQUIRED),
  };
}

void check_port(uint32_t port) {
  if (port != kPort) refuse(EINVAL, {Reason::kBadValue, "port_num", port, kPort});
}

Port::Port(const Settings& settings, const Profile& profile)
    : profile_(profile),
      host_(os::host_addresses()),
      gids_(settings.address ? std::vector{*settings.address} : host_),
      mtu_(mtu_at(gids_.front().address)) {
  gids_.resize(std::min<size_t>(gids_.size(), kGids));
}

os::InterfaceAddress Port::interface_of(const os::Address& ours) const {
  return os::find_address(host_, ours).value_or(os::InterfaceAddress{ours});
}

ibv_mtu Port::mtu_at(const os::Address& ours) const {
  constexpr unsigned kHeaders = 96;  // As Linux counts them.
  const unsigned room = os::interface_mtu(interface_of(ours).interface);
  unsigned mtu = kLargestMtu;
  while (room != 0 && mtu > IBV_MTU_256 && mtu_bytes(mtu) + kHeaders > room) --mtu;
  return static_cast<ibv_mtu>(mtu);
}

void Port::check_path(const queue::AddressVector& address, ibv_mtu mtu) const {
  if (profile_.infiniband) refuse(EINVAL, {Reason::kNoRoute, "another host, on InfiniBand"});
  if (address.source.is_v4() != address.destination.is_v4()) {
    refuse(EINVAL, {Reason::kNoRoute, "a dgid of another IP version than the sgid"});
  }
  if (const ibv_mtu most = mtu_at(address.source);
      mtu > most && !had_address(address.destination)) {
    refuse(EINVAL, {Reason::kMtuMismatch, "path_mtu", mtu_bytes(mtu), mtu_bytes(most)});
  }
}

bool Port::on_this_host(const os::Address& address) const {
  // The second look finds an address that the host got after we started.
  return had_address(address) || os::find_address(os::host_addresses(), address);
}

std::optional<uint8_t> Port::gid_index(const os::Address& address) const {
  const auto index = [&](const os::Address& wanted) -> std::optional<uint8_t> {
    const auto gid = std::ranges::find(gids_, wanted, &os::InterfaceAddress::address);
    return gid == gids_.end() ? std::nullopt : std::optional<uint8_t>(gid - gids_.begin());
  };
  const std::optional<uint8_t> exact = index(address);
  return exact || !address.is_loopback() ? exact : index(address.loopback_of_family());
}

std::optional<os::Address> Port::source_for(const os::Address& destination) const {
  if (gid_index(destination)) return destination;
  const bool here = destination.is_multicast() || on_this_host(destination);
  if (!here) {
    const std::optional<os::Address> routed = os::routed_source(destination);
    if (!routed || gid_index(*routed)) return routed;
  }
  for (const auto& [address, interface] : gids_) {
    if (address.is_v4() == destination.is_v4() && (here || !address.is_loopback())) return address;
  }
  return std::nullopt;
}

queue::AddressVector Port::resolve(const ibv_ah_attr& attr) const {
  check_port(attr.port_num);
  require_at_most("sl", attr.sl, 15);
  queue::AddressVector address{};
  address.source = address.destination = gids_.front().address;
  address.global = attr.is_global;
  if (!attr.is_global && profile_.needs_grh) refuse(EINVAL, kNoGrh);
  if (!attr.is_global) return address;

  require_at_most("sgid_index", attr.grh.sgid_index, gids_.size() - 1);
  address.source = gids_[attr.grh.sgid_index].address;
  address.destination = std::bit_cast<os::Address>(attr.grh.dgid);
  address.flow_label = attr.grh.flow_label & 0xfffff;
  address.hop_limit = attr.grh.hop_limit;
  address.traffic_class = attr.grh.traffic_class;
  return address;
}

ibv_ah_attr Port::reply_address(const ibv_wc& wc, const ibv_grh& grh) const {
  if (!(wc.wc_flags & IBV_WC_GRH)) {
    if (profile_.infiniband) return {.dlid = wc.slid, .sl = wc.sl, .port_num = kPort};
    refuse(EINVAL, {Reason::kBadValue, "wc_flags", wc.wc_flags, IBV_WC_GRH});
  }
  ibv_ah_attr attr{.grh = {.hop_limit = 0xff}, .is_global = 1, .port_num = kPort};
  os::Address ours;
  if (const uint32_t first = be32toh(grh.version_tclass_flow); first >> 28 == 6) {
    ours = std::bit_cast<os::Address>(grh.dgid);
    attr.grh.dgid = grh.sgid;
    attr.grh.flow_label = first & 0xfffff;
    attr.grh.traffic_class = static_cast<uint8_t>(first >> 20);
  } else {
    const iphdr ip = std::bit_cast<Ipv4Grh>(grh).ip;
    if (ip.version != 4) refuse(EINVAL, {Reason::kBadValue, "IP version in grh", ip.version, 4});
    ours = os::Address::from_v4(ip.daddr);
    attr.grh.dgid = std::bit_cast<ibv_gid>(os::Address::from_v4(ip.saddr));
    attr.grh.traffic_class = ip.tos;
  }
  // A datagram to a group, or to another address of the host, is answered from GID 0.
  attr.grh.sgid_index = gid_index(ours).value_or(0);
  return attr;
}

std::array<std::byte, kGrhSize> datagram_header(const queue::AddressVector& address,
                                                uint32_t length, bool immediate) {
  constexpr uint32_t kUdpBthDethIcrc = 8 + 12 + 8 + 4;
  const auto udp_length =
      static_cast<uint16_t>(kUdpBthDethIcrc + (immediate ? 4 : 0) + (length + 3) / 4 * 4);
  using Bytes = std::array<std::byte, kGrhSize>;
  if (!address.destination.is_v4() || !address.source.is_v4()) {
    return std::bit_cast<Bytes>(ibv_grh{
        .version_tclass_flow = htobe32(6U << 28 | address.traffic_class << 20 | address.flow_label),
        .paylen = htobe16(udp_length),
        .next_hdr = IPPROTO_UDP,
        .hop_limit = address.hop_limit,
        .sgid = std::bit_cast<ibv_gid>(address.source),
        .dgid = std::bit_cast<ibv_gid>(address.destination)});
  }
  Ipv4Grh grh{};
  grh.ip.version = 4;
  grh.ip.ihl = sizeof(iphdr) / 4;
  grh.ip.tos = address.traffic_class;
  grh.ip.tot_len = htobe16(static_cast<uint16_t>(sizeof(iphdr) + udp_length));
  grh.ip.frag_off = htobe16(IP_DF);
  grh.ip.ttl = address.hop_limit;
  grh.ip.protocol = IPPROTO_UDP;
  grh.ip.saddr = address.source.v4();
  grh.ip.daddr = address.destination.v4();
  grh.ip.check = os::ipv4_checksum(std::as_bytes(std::span(&grh.ip, 1)));
  return std::bit_cast<Bytes>(grh);
}

}  // namespace hv::verbs
