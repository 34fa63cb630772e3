#include "transport/links.hpp"

#include "transport/local/local_path.hpp"

namespace hv::transport {
namespace {

using device::Outcome;

// A UD QP chooses its link anew for each datagram.
class DatagramPath final : public device::Path {
 public:
  DatagramPath(LocalLink& link, roce::Wire& wire, device::Qp& qp, const ibv_qp_attr& attr,
               std::vector<std::shared_ptr<roce::UdpSocket>> sockets)
      : local_(link, qp, std::nullopt), packets_(wire, qp, attr, {}, std::move(sockets)) {}

  Outcome execute(const ibv_send_wr& wr, bool asleep) override {
    if (static_cast<const queue::AddressVector*>(wr.wr.ud.ah)->by_wire) {
      return packets_.send_datagram(wr, true);
    }
    const Outcome outcome = local_.execute(wr, asleep);
    return outcome.kind == Outcome::Kind::kApart ? packets_.send_datagram(wr, false) : outcome;
  }
  void abandon() override { local_.abandon(); }
  void drop_dead_peer() override { local_.drop_dead_peer(); }

 private:
  LocalPath local_;
  roce::Transport packets_;
};

}  // namespace

Links::Links(device::Device& device, const os::Settings& settings)
    : device_(device),
      always_wire_(settings.wire || !settings.pcap.empty()),
      local_(device, std::bind_front(&Links::hear, this)),
      wire_(device, local_, local_.block(), settings) {
  const std::lock_guard control(device.control);
  device.attach(*this);
  device.shared.identity.block = block();
  local_.listen();
}

Links::~Links() { device_.loop.stop(); }

bool Links::uses_wire(const os::Address& destination) const {
  return !destination.is_multicast() && (always_wire_ || !device_.port.on_this_host(destination));
}

std::vector<std::shared_ptr<roce::UdpSocket>> Links::open_sockets(const os::Address& listening,
                                                                  bool both) {
  std::vector<std::shared_ptr<roce::UdpSocket>> sockets;
  const auto open = [&](const os::Address& address) {
    try {
      if (always_wire_ || !address.is_loopback()) sockets.push_back(wire_.ports.open(address));
    } catch (const Refusal&) {
      // The host's own processes can still get through.
    }
  };
  if (!listening.is_unspecified()) return open(listening), sockets;
  for (const os::InterfaceAddress& gid : device_.port.gids()) {
    if (both || gid.address.is_v4() == listening.is_v4()) open(gid.address);
  }
  return sockets;
}

device::PortHold Links::hold_port(const os::Address& ours) { return wire_.ports.open(ours); }

device::PortHold Links::hold_ports(const os::Address& listening, bool both_families) {
  return std::make_shared<decltype(open_sockets({}, true))>(open_sockets(listening, both_families));
}

std::unique_ptr<device::Path> Links::open_path(device::Qp& qp, const ibv_qp_attr& attr) {
  using Kind = device::QpStatistics::Link;
  device::QpStatistics& shown = qp.statistics();
  if (qp.type() == IBV_QPT_UD) {
    shown.link = always_wire_ ? Kind::kWire : Kind::kLocal;
    return std::make_unique<DatagramPath>(local_, wire_, qp, attr, open_sockets({}, true));
  }
  const queue::AddressVector address = device_.port.resolve(attr.ah_attr);
  // The ECN bits would promise a reaction to congestion marks.
  const auto traffic_class = static_cast<uint8_t>(address.traffic_class & ~3);
  roce::Route route{nullptr,
                    {address.source, address.destination, os::kRocePort, traffic_class},
                    device::block_of(attr.dest_qp_num)};
  std::vector<std::shared_ptr<roce::UdpSocket>> sockets;
  std::ranges::copy(std::bit_cast<std::array<uint64_t, 2>>(address.destination),
                    shown.peer.begin());
  shown.link = Kind::kSocket;
  if (uses_wire(address.destination)) {
    shown.link = Kind::kWire;
    device_.port.check_path(address, attr.path_mtu);
    route.socket = sockets.emplace_back(wire_.ports.open(address.source)).get();
  } else if (!local_.keeps_apart(route.block)) {
    shown.link = Kind::kLocal;
    return std::make_unique<LocalPath>(local_, qp, attr.dest_qp_num);
  }
  return std::make_unique<roce::Transport>(wire_, qp, attr, route, std::move(sockets));
}

bool Links::reach(uint32_t block) {
  return block == device::Correspondent::kAnotherHost || local_.reach(block);
}

void Links::send_mad(const device::Correspondent& receiver, const device::Mad& mad) {
  if (receiver.block == device::Correspondent::kAnotherHost) return wire_.send_mad(receiver, mad);
  local_.post(receiver.block, {}, mad);
}

void Links::hear(uint32_t block, bool trusted, const Letter& letter,
                 std::span<const std::byte> body) {
  if (letter.kind != Letter::Kind::kMad) return wire_.hear(block, trusted, letter, body);
  device::Mad mad;
  if (body.size() != mad.size() || !device_.management) return;
  std::ranges::copy(body, mad.begin());
  device_.management->receive({block}, mad);
}

device::Grace Links::await_hazards(const device::Revoked& revoked, os::Instant deadline,
                                   device::Grace::Stopped stopped) {
  device_.shared.advance_epoch();
  device::Grace grace = local_.await_hazards(revoked, deadline, stopped);
  // What a QP has executed is acknowledged before anybody hears that it has ended.
  if (revoked.kind == device::Revoked::Kind::kQp) wire_.polling.send_acks();
  return grace;
}

}  // namespace hv::transport
