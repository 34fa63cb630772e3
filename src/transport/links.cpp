#include "transport/links.hpp"

#include "transport/local/impaired_path.hpp"

namespace hv::transport {
namespace {

// A UD QP chooses its link anew for each datagram.
class DatagramPath final : public verbs::Path {
 public:
  DatagramPath(LocalLink& link, roce::Wire& wire, verbs::Qp& qp, const ibv_qp_attr& attr,
               std::vector<std::shared_ptr<roce::UdpSocket>> sockets)
      : local_(link, qp, std::nullopt), packets_(wire, qp, attr, {}, std::move(sockets)) {}

  Outcome execute(const ibv_send_wr& wr, bool asleep) override {
    if (static_cast<const queue::AddressVector*>(wr.wr.ud.ah)->by_wire) {
      return packets_.send_datagram(wr, true);
    }
    const Outcome outcome = local_.execute(wr, asleep);
    return outcome.kind == Outcome::Kind::kUnmapped ? packets_.send_datagram(wr, false) : outcome;
  }
  void push() override { local_.push(); }
  [[nodiscard]] bool has_begun_waiting() const override { return local_.is_timing(); }
  void abandon() override { local_.abandon(); }
  void drop_dead_peer() override { local_.drop_dead_peer(); }

 private:
  ImpairedPath local_;
  roce::Transport packets_;
};

}  // namespace

Links::Links(verbs::Driver& driver, const Settings& settings)
    : driver_(driver),
      always_wire_(settings.wire || !settings.pcap.empty()),
      local_(driver, std::bind_front(&Links::hear, this)),
      wire_(driver, local_, local_.block(), settings) {
  const std::lock_guard control(driver.control);
  driver.attach(local_, *this, *this, *this);
  driver.shared.identity.block = local_.block();
  local_.listen();
}

Links::~Links() { driver_.loop.stop(); }

bool Links::uses_wire(const os::Address& destination) const {
  return !destination.is_multicast() && (always_wire_ || !driver_.devices.host.has(destination));
}

std::vector<std::shared_ptr<roce::UdpSocket>> Links::open_sockets(
    const std::vector<os::Address>& addresses) {
  std::vector<std::shared_ptr<roce::UdpSocket>> sockets;
  for (const os::Address& address : addresses) {
    try {
      if (always_wire_ || !address.is_loopback()) sockets.push_back(wire_.ports.open(address));
    } catch (const os::Error&) {
      // Without the UDP port, this host's processes can still use the local link.
    }
  }
  return sockets;
}

verbs::PortHold Links::hold_port(const os::Address& ours) { return wire_.ports.open(ours); }

verbs::PortHold Links::hold_ports(const os::Address& listening, bool both_families) {
  std::vector<os::Address> addresses{listening};
  if (listening.is_unspecified()) addresses = driver_.devices.addresses();
  std::erase_if(addresses, [&](const os::Address& address) {
    return !both_families && address.is_v4() != listening.is_v4();
  });
  return std::make_shared<decltype(open_sockets({}))>(open_sockets(addresses));
}

std::unique_ptr<verbs::Path> Links::open_path(verbs::Qp& qp, const ibv_qp_attr& attr) {
  using Kind = shm::QpStatistics::Link;
  shm::QpStatistics& shown = qp.statistics();
  if (qp.type() == IBV_QPT_UD) {
    shown.link = always_wire_ ? Kind::kWire : Kind::kLocal;
    return std::make_unique<DatagramPath>(local_, wire_, qp, attr,
                                          open_sockets(qp.device().port.addresses()));
  }
  const queue::AddressVector& address = qp.address();
  // The ECN bits would promise a reaction to congestion marks.
  const auto traffic_class = static_cast<uint8_t>(address.traffic_class & ~3);
  roce::Route route{nullptr,
                    {address.source, address.destination, kRocePort, traffic_class},
                    block_of(attr.dest_qp_num)};
  std::vector<std::shared_ptr<roce::UdpSocket>> sockets;
  std::ranges::copy(std::bit_cast<std::array<uint64_t, 2>>(address.destination),
                    shown.peer.begin());
  shown.link = Kind::kSocket;
  if (uses_wire(address.destination)) {
    shown.link = Kind::kWire;
    qp.device().port.check_path(address, attr.path_mtu);
    route.socket = sockets.emplace_back(wire_.ports.open(address.source)).get();
  } else if (!local_.is_unmapped(route.block)) {
    shown.link = Kind::kLocal;
    return std::make_unique<ImpairedPath>(local_, qp, attr.dest_qp_num);
  }
  return std::make_unique<roce::Transport>(wire_, qp, attr, route, std::move(sockets));
}

bool Links::reach(uint32_t block) {
  return block == verbs::MadPeer::kAnotherHost || local_.reach(block);
}

void Links::send(const verbs::MadPeer& receiver, const verbs::Mad& mad) {
  if (receiver.block == verbs::MadPeer::kAnotherHost) return wire_.send_mad(receiver, mad);
  local_.post(receiver.block, {.source = receiver.ours, .destination = receiver.theirs}, mad);
}

void Links::hear(uint32_t block, bool trusted, const IpcMessage& ipc,
                 std::span<const std::byte> body) {
  if (ipc.kind != IpcMessage::Kind::kMad) return wire_.hear(block, trusted, ipc, body);
  verbs::Mad mad;
  if (body.size() != mad.size() || !driver_.management) return;
  std::ranges::copy(body, mad.begin());
  driver_.management->receive({block, ipc.destination, ipc.source}, mad);
}

verbs::Grace Links::await(const verbs::Revoked& revoked, os::Instant deadline,
                          verbs::Grace::Stopped stopped) {
  driver_.shared.advance_epoch();
  verbs::Grace grace = local_.await_hazards(revoked, deadline, stopped);
  // Acknowledge the requests that a QP has executed before anybody hears that the QP has ended.
  if (revoked.kind == verbs::Revoked::Kind::kQp) wire_.polling.send_acks();
  return grace;
}

}  // namespace hv::transport
