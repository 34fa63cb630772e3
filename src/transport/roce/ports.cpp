#include "transport/roce/ports.hpp"

#include <fmt/format.h>

#include "os/complain.hpp"

namespace hv::roce {

using transport::Letter;

std::shared_ptr<UdpSocket> Ports::find(const os::Address& address) const {
  const auto found = sockets_.find(address);
  return found == sockets_.end() ? nullptr : found->second.lock();
}

std::shared_ptr<UdpSocket> Ports::open(const os::Address& address) {
  std::shared_ptr<UdpSocket> socket = find(address);
  if (socket) return socket;
  try {
    socket = {new UdpSocket(device_.port.interface_of(address)),
              [this](UdpSocket* last) { close(last); }};
  } catch (const Refusal& refusal) {
    if (refusal.error == EADDRINUSE) {
      os::complain(fmt::format("UDP port {} of {}", os::kRocePort, address.text()).c_str(),
                   "another program or user has it, so other hosts cannot be reached from there");
    }
    throw;
  }
  sockets_[address] = socket;
  polling_.add(*socket);
  alarm_.ring_by(socket->steering.attend(*socket, block_, os::Clock::now()));
  return socket;
}

void Ports::close(UdpSocket* socket) {
  std::unique_ptr<UdpSocket> owned(socket);
  const Letter left{.kind = Letter::Kind::kLeft, .source = socket->address()};
  const std::set<uint32_t> neighbours = std::move(socket->steering.neighbours);
  polling_.remove(*socket);
  sockets_.erase(socket->address());
  owned.reset();
  for (const uint32_t block : neighbours) post_.post(block, left, {});
}

void Ports::await_steering() {
  constexpr os::Duration kLongestDiscovery = std::chrono::milliseconds(50);
  std::unique_lock control(device_.control);
  steered_.wait_for(control, kLongestDiscovery, [&] {
    return std::ranges::none_of(
        sockets_, [](const auto& entry) { return entry.second.lock()->steering.unsettled(); });
  });
}

void Ports::attend(os::Instant now) {
  for (const auto& [address, weak] : sockets_) {
    const std::shared_ptr<UdpSocket> socket = weak.lock();
    alarm_.ring_by(socket->steering.attend(*socket, block_, now));
  }
  steered_.notify_all();
}

void Ports::look_for_others(UdpSocket& socket) {
  socket.steering.note_others();
  alarm_.ring_by(socket.steering.attend(socket, block_, os::Clock::now()));
}

void Ports::run(const DeferredWork::Item& item) {
  const auto& [block, letter, body] = item;
  if (block == block_) return hear(block_, letter, body);
  if (letter.kind == Letter::Kind::kForwarded) return forward(block, letter, body);
  if (!post_.post(block, letter, body) || letter.kind != Letter::Kind::kPlace) return;
  if (const auto socket = find(letter.source)) socket->steering.neighbours.insert(block);
}

void Ports::forward(uint32_t block, const Letter& letter, Bytes body) {
  const std::shared_ptr<UdpSocket> socket = find(letter.destination);
  if (!socket) return;
  if (post_.post(block, letter, body)) return look_for_others(*socket);
  const std::optional<Packet> packet = decode(body);
  // If its process is gone, its peer is owed the answer for an unknown connection.
  if (packet && packet->qpn == device::kManagementQpn && !device_.link().reach(block))
    hear_mad(letter, packet->payload);
}

void Ports::hear(uint32_t block, const Letter& letter, Bytes body) {
  if (letter.kind == Letter::Kind::kLeft) {
    // The socket that took its index would get packets only by chance.
    for (const auto& [address, weak] : sockets_) {
      const std::shared_ptr<UdpSocket> socket = weak.lock();
      if ((letter.source == address || letter.source.is_unspecified()) &&
          socket->steering.neighbours.erase(block) > 0) {
        look_for_others(*socket);
      }
    }
  } else if (letter.kind != Letter::Kind::kPlace) {
    hear_mad(letter, body);
  } else if (const auto socket = find(letter.source)) {
    socket->steering.hear(*socket, block_, block, letter.discovery, letter.index);
    steered_.notify_all();
  }
}

void Ports::hear_mad(const Letter& letter, Bytes body) {
  device::Mad mad;
  if (body.size() != mad.size() || !device_.management) return;
  std::ranges::copy(body, mad.begin());
  constexpr uint32_t kRemote = device::Correspondent::kAnotherHost;
  if (letter.kind == Letter::Kind::kBounced) {
    device_.management->bounce({kRemote, letter.source, letter.destination}, mad);
  } else {
    device_.management->receive({kRemote, letter.destination, letter.source}, mad);
  }
}

}  // namespace hv::roce
