#include "verbs/port.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "os/ip_fields.hpp"

namespace hv::verbs {
namespace {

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
  const auto bytes = std::as_bytes(std::span(&grh, 1));
  const bool is_v6 = std::to_integer<unsigned>(bytes.front()) >> 4 == 6;
  const auto header = is_v6 ? bytes : bytes.last(os::IpFields::kV4Size);
  if (const auto version = std::to_integer<unsigned>(header.front()) >> 4; !is_v6 && version != 4)
    refuse(EINVAL, {Reason::kBadValue, "IP version in grh", version, 4});
  const os::IpFields ip = os::IpFields::decode(header).value_or(os::IpFields());
  const os::Address& ours = ip.destination;
  ibv_ah_attr attr{.grh = {.dgid = std::bit_cast<ibv_gid>(ip.source),
                           .flow_label = ip.flow_label,
                           .hop_limit = 0xff,
                           .traffic_class = ip.traffic_class},
                   .is_global = 1,
                   .port_num = kPort};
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
  os::IpFields ip{address.source,        address.destination, udp_length,
                  address.traffic_class, address.hop_limit,   address.flow_label};
  ip.set_checksum();
  std::array<std::byte, kGrhSize> grh{};
  ip.encode(std::span(grh).last(ip.size()));
  return grh;
}

}  // namespace hv::verbs
