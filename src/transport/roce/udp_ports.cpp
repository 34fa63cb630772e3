#include "transport/roce/udp_ports.hpp"

#include "os/complain.hpp"
#include "os/format.hpp"
#include "os/unix_socket.hpp"

namespace hv::roce {
namespace {

std::string name_of(const os::Address& address, uint32_t block) {
  return os::format("hostverbs/udp/{}/{}", address.text(), block);
}

}  // namespace

using transport::IpcMessage;

std::shared_ptr<UdpSocket> UdpPorts::find(const os::Address& address) const {
  const auto found = sockets_.find(address);
  return found == sockets_.end() ? nullptr : found->second.socket.lock();
}

std::shared_ptr<UdpSocket> UdpPorts::open(const os::Address& address) {
  assert(os::is_held(driver_.control));
  std::shared_ptr<UdpSocket> socket = find(address);
  if (socket) return socket;
  // The name comes first, so that no process has an index and cannot be found.
  os::Fd name = os::datagram_socket(name_of(address, block_));
  try {
    socket = {new UdpSocket(driver_.devices.host.interface_of(address)),
              [this](UdpSocket* last) { close(last); }};
  } catch (const os::Error& refusal) {
    if (refusal.error == EADDRINUSE) {
      os::complain(os::format("UDP port {} of {}", kRocePort, address.text()).c_str(),
                   "another program or user has it, so other hosts cannot be reached from there");
    }
    throw;
  }
  sockets_[address] = {socket, std::move(name)};
  polling_.add(*socket);
  steer(*socket, os::Clock::now());
  return socket;
}

void UdpPorts::close(UdpSocket* socket) {
  std::unique_ptr<UdpSocket> owned(socket);
  const IpcMessage left{.kind = IpcMessage::Kind::kLeft, .source = socket->address()};
  const std::set<uint32_t> sharers = std::move(socket->steering.sharers);
  polling_.remove(*socket);
  sockets_.erase(socket->address());
  owned.reset();
  for (const uint32_t block : sharers) post_.post(block, left, {});
}

void UdpPorts::await_steering() {
  constexpr os::Duration kLongestDiscovery = std::chrono::milliseconds(50);
  std::unique_lock control(driver_.control);
  steered_.wait_for(control, kLongestDiscovery, [&] {
    return std::ranges::none_of(sockets_, [](const auto& entry) {
      return entry.second.socket.lock()->steering.unsettled();
    });
  });
}

void UdpPorts::attend(os::Instant now) {
  assert(os::is_held(driver_.control));
  for (const auto& [address, entry] : sockets_) steer(*entry.socket.lock(), now);
  steered_.notify_all();
}

void UdpPorts::steer(UdpSocket& socket, os::Instant now) {
  alarm_.ring_by(socket.steering.attend(socket, block_, now));
  // One search is enough, since a process that joins later sends us a probe.
  if (!socket.steering.has_stalled() || std::exchange(sockets_.at(socket.address()).searched, true))
    return;
  find_silent_sharers(socket);
  socket.steering.note_others();  // One of them may have died before the search.
  alarm_.ring_by(now);
}

// A stopped process answers no probe, yet its death may move our index. So connect to each process
// that has the address, in order to hear of that death.
void UdpPorts::find_silent_sharers(UdpSocket& socket) {
  for (uint32_t block = 1; block <= kBlocks; ++block) {
    if (block != block_ && os::is_bound(name_of(socket.address(), block)) &&
        driver_.mads().reach(block))
      socket.steering.sharers.insert(block);
  }
}

void UdpPorts::look_for_others(UdpSocket& socket) {
  socket.steering.note_others();
  steer(socket, os::Clock::now());
}

void UdpPorts::run(const DeferredWork::Item& item) {
  const auto& [block, ipc, body] = item;
  if (block == block_) return hear(block_, ipc, body);
  if (ipc.kind == IpcMessage::Kind::kForwarded) return forward(block, ipc, body);
  if (ipc.kind != IpcMessage::Kind::kPlace) {
    post_.post(block, ipc, body);
  } else if (const auto socket = find(ipc.source)) {  // A socket that has closed has no index.
    if (post_.post(block, ipc, body)) socket->steering.sharers.insert(block);
  }
}

void UdpPorts::forward(uint32_t block, const IpcMessage& ipc, Bytes body) {
  const std::shared_ptr<UdpSocket> socket = find(ipc.destination);
  if (!socket) return;
  if (post_.post(block, ipc, body)) return look_for_others(*socket);
  const std::optional<Packet> packet = decode(body);
  // If the MAD's process is gone, our connection manager gives the answer for an unknown
  // connection.
  if (packet && packet->qpn == verbs::kManagementQpn && !driver_.mads().reach(block))
    hear_mad(ipc, packet->payload);
}

void UdpPorts::hear(uint32_t block, const IpcMessage& ipc, Bytes body) {
  assert(os::is_held(driver_.control));
  if (ipc.kind == IpcMessage::Kind::kLeft) {
    // The kernel has moved another socket to the closed one's index, so the BPF program is out of
    // date.
    for (const auto& [address, entry] : sockets_) {
      const std::shared_ptr<UdpSocket> socket = entry.socket.lock();
      if ((ipc.source == address || ipc.source.is_unspecified()) &&
          socket->steering.sharers.erase(block) > 0) {
        socket->steering.note_departure(block, os::Clock::now());
        look_for_others(*socket);
      }
    }
  } else if (ipc.kind != IpcMessage::Kind::kPlace) {
    hear_mad(ipc, body);
  } else if (const auto socket = find(ipc.source)) {
    socket->steering.hear(*socket, block_, block, ipc.discovery, ipc.index);
    steered_.notify_all();
  }
}

void UdpPorts::hear_mad(const IpcMessage& ipc, Bytes body) {
  verbs::Mad mad;
  if (body.size() != mad.size() || !driver_.management) return;
  std::ranges::copy(body, mad.begin());
  constexpr uint32_t kRemote = verbs::MadPeer::kAnotherHost;
  if (ipc.kind == IpcMessage::Kind::kBounced) {
    driver_.management->bounce({kRemote, ipc.source, ipc.destination}, mad);
  } else {
    driver_.management->receive({kRemote, ipc.destination, ipc.source}, mad);
  }
}

}  // namespace hv::roce
