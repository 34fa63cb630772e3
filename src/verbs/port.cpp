#include "verbs/port.hpp"

#include <endian.h>
#include <netinet/ip.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace hv::verbs {
namespace {

struct Ipv4Grh {
  std::array<uint8_t, kGrhSize - sizeof(iphdr)> unused;
  iphdr ip;
};

// Programs keep GID indexes, so an entry stays at its index for as long as its address is assigned.
// Only the first `fixed` entries, which the profile lays out, always have the first address.
GidTable merged(GidTable kept, const GidTable& fresh, size_t fixed) {
  std::copy_n(fresh.begin(), fixed, kept.begin());
  const auto rest = std::span(kept).subspan(fixed);
  for (std::optional<Gid>& entry : rest) {
    if (std::ranges::count(fresh, entry) == 0) entry.reset();
  }
  for (const std::optional<Gid>& entry : fresh) {
    if (!entry || std::ranges::count(kept, entry) != 0) continue;
    const auto hole = std::ranges::find(rest, std::optional<Gid>());
    if (hole != rest.end()) *hole = entry;
  }
  return kept;
}

}  // namespace

ibv_port_attr Port::attributes(bool down) const {
  return {
      .state = down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
      .max_mtu = kLargestMtu,
      .active_mtu = mtu_,
      .gid_tbl_len = kGids,
      .port_cap_flags = IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
      .max_msg_sz = profile_.max_msg_sz,
      .pkey_tbl_len = 1,
      .lid = lid_,
      .sm_lid = devices_.front().lid,
      .max_vl_num = 1,
      .active_width = 2,   // 4X.
      .active_speed = 32,  // 25 Gb/s a lane. Programs only rank devices by it.
      .phys_state = static_cast<uint8_t>(down ? 3 : 5),  // Disabled, or link up.
      .link_layer =
          static_cast<uint8_t>(lid_ ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET),
      .flags = static_cast<uint8_t>(lid_ ? 0 : IBV_QPF_GRH_REQUIRED),
  };
}

void check_port(uint32_t port) {
  if (port != kPort) refuse(EINVAL, {Reason::kBadValue, "port_num", port, kPort});
}

Port::Port(const DeviceInfo& info, std::span<const DeviceInfo> devices, const Profile& profile,
           const HostNetwork& host)
    : profile_(profile), host_(host), devices_(devices), lid_(info.lid), named_(info.named) {
  update(info);
}

bool Port::update(const DeviceInfo& info) {
  mtu_ = host_.mtu_at(info.address);
  const std::lock_guard held(mutex_);
  address_ = info.address;
  const GidTable before = std::exchange(gids_, merged(gids_, info.gids, profile_.gids.size()));
  return gids_ != before;
}

GidTable Port::gids() const {
  const std::lock_guard held(mutex_);
  return gids_;
}

std::vector<os::Address> Port::addresses() const {
  std::vector<os::Address> found;
  for (const std::optional<Gid>& gid : gids()) {
    if (gid && std::ranges::count(found, gid->address) == 0) found.push_back(gid->address);
  }
  return found;
}

std::optional<uint8_t> Port::gid_index(const os::Address& address) const {
  const std::lock_guard held(mutex_);
  const auto index_of_gid = [&](const os::Address& wanted) {
    std::optional<uint8_t> found;
    for (uint8_t index = 0; const std::optional<Gid>& gid : gids_) {
      if (gid && gid->value == wanted) {
        if (gid->type != IBV_GID_TYPE_ROCE_V1) return std::optional(index);
        found = index;
      }
      ++index;
    }
    return found;
  };
  const std::optional<uint8_t> exact = index_of_gid(address);
  // The GID 127.0.0.1 of hostverbs0 stands for all of 127.0.0.0/8.
  if (exact || named_ || !address.is_loopback()) return exact;
  return index_of_gid(address.loopback_of_family());
}

void Port::check_path(const queue::AddressVector& address, ibv_mtu mtu) const {
  if (profile_.infiniband)
    refuse(EINVAL, {Reason::kNoRoute, "another host under an InfiniBand profile"});
  if (address.source.is_v4() != address.destination.is_v4()) {
    refuse(EINVAL, {Reason::kNoRoute, "a dgid of another IP version than the sgid"});
  }
  if (const ibv_mtu most = host_.mtu_at(address.source);
      mtu > most && !host_.knows(address.destination)) {
    refuse(EINVAL, {Reason::kMtuMismatch, "active_mtu", mtu_bytes(mtu), mtu_bytes(most)});
  }
}

queue::AddressVector Port::resolve(const ibv_ah_attr& attr) const {
  check_port(attr.port_num);
  require_at_most("sl", attr.sl, 15);
  queue::AddressVector address{};
  address.global = attr.is_global;
  if (!attr.is_global) {
    if (profile_.needs_grh) refuse(EINVAL, kNoGrh);
    const auto other = std::ranges::find(devices_, attr.dlid, &DeviceInfo::lid);
    const std::lock_guard held(mutex_);
    address.source = address_;
    address.destination = named_ && lid_ && other != devices_.end() ? other->address : address_;
    return address;
  }

  std::unique_lock held(mutex_);
  const std::optional<Gid> sgid =
      attr.grh.sgid_index < kGids ? gids_[attr.grh.sgid_index] : std::nullopt;
  if (!sgid) {
    const auto last = std::ranges::find_if(gids_.rbegin(), gids_.rend(),
                                           [](const auto& gid) { return gid.has_value(); });
    if (last != gids_.rend())
      require_at_most("sgid_index", attr.grh.sgid_index, gids_.rend() - last - 1);
    refuse(EINVAL, {Reason::kBadValue, "an sgid_index whose entry of the GID table is empty"});
  }
  held.unlock();
  address.source = sgid->address;
  address.destination = host_.address_of(attr.grh.dgid);
  address.roce_v1 = sgid->type == IBV_GID_TYPE_ROCE_V1;
  if (address.roce_v1 && !address.destination.is_multicast() && !host_.has(address.destination)) {
    refuse(EINVAL, kRoceV1);
  }
  address.flow_label = attr.grh.flow_label & 0xfffff;
  address.hop_limit = attr.grh.hop_limit;
  address.traffic_class = attr.grh.traffic_class;
  return address;
}

ibv_ah_attr Port::reply_address(const ibv_wc& wc, const ibv_grh& grh) const {
  if (!(wc.wc_flags & IBV_WC_GRH)) {
    if (profile_.infiniband) return {.dlid = wc.slid, .sl = wc.sl, .port_num = kPort};
    refuse(EINVAL, {Reason::kMissingAttribute, "wc_flags", wc.wc_flags, IBV_WC_GRH});
  }
  ibv_ah_attr attr{.grh = {.hop_limit = 0xff}, .is_global = 1, .port_num = kPort};
  os::Address ours;
  if (const uint32_t word = be32toh(grh.version_tclass_flow); word >> 28 == 6) {
    ours = std::bit_cast<os::Address>(grh.dgid);
    attr.grh.dgid = grh.sgid;
    attr.grh.flow_label = word & 0xfffff;
    attr.grh.traffic_class = static_cast<uint8_t>(word >> 20);
  } else {
    const iphdr ip = std::bit_cast<Ipv4Grh>(grh).ip;
    if (ip.version != 4) refuse(EINVAL, {Reason::kBadValue, "IP version in grh", ip.version, 4});
    ours = os::Address::from_v4(ip.daddr);
    attr.grh.dgid = std::bit_cast<ibv_gid>(os::Address::from_v4(ip.saddr));
    attr.grh.traffic_class = ip.tos;
  }
  // A datagram to a group, or to another address of the host, is answered from the first address.
  std::unique_lock held(mutex_);
  const os::Address first = address_;
  held.unlock();
  attr.grh.sgid_index = gid_index(ours).value_or(gid_index(first).value_or(0));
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
