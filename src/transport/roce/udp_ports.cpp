#include "transport/roce/udp_ports.hpp"

#include "os/complain.hpp"
#include "os/format.hpp"
#include "os/unix_socket.hpp"

namespace hv::roce {
namespace {

constexpr uint16_t kNoIndex = UINT16_MAX;  // Answers no probe.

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
  std::set<uint32_t> sharers = std::move(socket->steering.sharers);
  polling_.remove(*socket);
  auto entry = sockets_.extract(socket->address());  // The name outlasts the socket.
  if (entry) sharers.merge(entry.mapped().found);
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
  Entry& entry = sockets_.at(socket.address());
  // One search is enough, since a process that joins later sends us a probe.
  if (entry.searched || !socket.steering.has_stalled()) return;
  entry.searched = search(socket.address(), entry.found);
  if (!entry.searched) return;
  socket.steering.note_others();  // A process may have died before the search.
  alarm_.ring_by(now);
}

// A stopped process answers no probe, yet its leaving may move our index. So introduce ourselves to
// each process that has the address: the connection tells of its death, and the message makes it
// report a close. False without a descriptor to search with.
bool UdpPorts::search(const os::Address& address, std::set<uint32_t>& found) {
  const os::Fd asker = os::datagram_socket();
  if (!asker) return false;
  const IpcMessage here{.kind = IpcMessage::Kind::kPlace, .index = kNoIndex, .source = address};
  for (uint32_t block = 1; block <= kBlocks; ++block) {
    if (block != block_ && os::is_bound(name_of(address, block), asker) &&
        post_.post(block, here, {}))
      found.insert(block);
  }
  return true;
}

bool UdpPorts::found_by_name(uint32_t block) const {
  return std::ranges::any_of(sockets_,
                             [&](const auto& entry) { return entry.second.found.contains(block); });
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
    for (auto& [address, entry] : sockets_) {
      const std::shared_ptr<UdpSocket> socket = entry.socket.lock();
      if ((ipc.source == address || ipc.source.is_unspecified()) &&
          socket->steering.sharers.erase(block) + entry.found.erase(block) > 0) {
        socket->steering.note_departure(block, os::Clock::now());
        look_for_others(*socket);
      }
    }
  } else if (ipc.kind != IpcMessage::Kind::kPlace) {
    hear_mad(ipc, body);
  } else if (const auto socket = find(ipc.source)) {
    socket->steering.hear(*socket, block_, block, ipc.discovery, ipc.index);
    steered_.notify_all();
  } else if (block != block_) {
    // We closed the port before we knew that the sender would want to hear of it.
    post_.post(block, {.kind = IpcMessage::Kind::kLeft, .source = ipc.source}, {});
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
