#include "cm/ports.hpp"

#include <bit>

#include "base/fault.hpp"
#include "os/format.hpp"
#include "os/random.hpp"
#include "os/unix_socket.hpp"

namespace hv::cm {
namespace {

// Binding port 0 picks from kFirstEphemeral up to kFirstSource. Source ports are the rest.
constexpr unsigned kFirstEphemeral = 32768;
constexpr unsigned kFirstSource = 40960;
constexpr unsigned kRunLength = 32;
constexpr unsigned kRuns = (65536 - kFirstSource) / kRunLength;
constexpr os::Duration kTimeToListen = std::chrono::milliseconds(400);

struct Envelope {
  verbs::MadPeer sender;
  verbs::Mad mad;
};

std::string name_of(const Service& service) {
  return os::format("hostverbs/port/{:x}/{}/{}", service.space, service.port,
                    service.both_families ? "*" : service.address.text());
}

// The other bindings of the port that take requests for the service's address, narrowest first.
std::vector<Service> wider_than(Service service) {
  if (service.both_families) return {};
  std::vector<Service> wider;
  if (!service.address.is_unspecified()) {
    wider.push_back({service.space, service.port, service.address.wildcard()});
  }
  wider.push_back({service.space, service.port, {}, true});
  return wider;
}

os::Fd bind_unless_taken(const std::string& name) {
  os::Fd socket = os::datagram_socket(name);
  if (!socket && errno != EADDRINUSE) refuse(errno, {Reason::kSystemCall, "binding a Unix socket"});
  return socket;
}

}  // namespace

Ports::Ports(os::EventLoop& loop, const verbs::Devices& devices, Arrival arrival)
    : loop_(loop), devices_(devices), arrival_(std::move(arrival)) {}

std::vector<Service> Ports::overlapping(Service service) const {
  std::vector<Service> others = wider_than(service);
  if (!service.address.is_unspecified()) return others;
  const auto add = [&](const os::Address& address) {
    if (service.both_families || address.is_v4() == service.address.is_v4()) {
      others.push_back({service.space, service.port, address});
    }
  };
  for (const os::InterfaceAddress& entry : os::host_addresses()) add(entry.address);
  // A device's address in 127.0.0.0/8 is not listed on any interface.
  for (const os::Address& address : devices_.addresses()) {
    if (address.is_loopback()) add(address);
  }
  if (service.both_families) {
    add({});
    add(os::Address::from_v4(0));
  }
  return others;
}

std::shared_ptr<Ports::Binding> Ports::try_claim(const Service& wanted, bool reusable) {
  os::Fd socket = bind_unless_taken(name_of(wanted));
  if (!socket) return nullptr;
  // Bind first and check for overlaps second, so that of two racing processes at least one sees the
  // other.
  const auto taken = [&](const Service& other) {
    const std::string name = name_of(other);
    return !(reusable && find_reusable(name)) && os::is_bound(name);
  };
  if (std::ranges::any_of(overlapping(wanted), taken)) return nullptr;
  auto made = std::make_shared<Binding>();
  made->service = wanted;
  made->listener_expected_by = os::Clock::now() + kTimeToListen;
  made->socket = std::move(socket);
  // The handler holds a reference, since handling a request may release the last other reference.
  made->watch.emplace(loop_, made->socket.get(),
                      [this, claim = std::weak_ptr(made)] { hear(*claim.lock()); });
  if (reusable) allow_reuse(made);
  return made;
}

void Ports::allow_reuse(const std::shared_ptr<Binding>& claim) {
  std::erase_if(reusable_, [](const auto& entry) { return entry.second.expired(); });
  reusable_[name_of(claim->service)] = claim;
}

// As in Linux's rdma_listen(), a listener does not share its port.
std::shared_ptr<Ports::Binding> Ports::find_reusable(const std::string& name) const {
  const auto found = reusable_.find(name);
  const std::shared_ptr<Binding> held = found == reusable_.end() ? nullptr : found->second.lock();
  return held && !held->listener ? held : nullptr;
}

bool Ports::is_shared(const std::shared_ptr<Binding>& claim) const {
  const auto held = [&](const Service& other) { return find_reusable(name_of(other)) != nullptr; };
  return claim.use_count() > 1 ||
         (!reusable_.empty() && std::ranges::any_of(overlapping(claim->service), held));
}

std::shared_ptr<Ports::Binding> Ports::claim(Service wanted, bool reusable) {
  if (wanted.port != 0) {
    if (auto held = reusable ? find_reusable(name_of(wanted)) : nullptr) return held;
    if (auto made = try_claim(wanted, reusable)) return made;
    refuse(EADDRINUSE, {Reason::kInUse, "port", wanted.port});
  }
  constexpr unsigned kCount = kFirstSource - kFirstEphemeral;
  const uint64_t start = os::random_bits() % kCount;
  for (unsigned i = 0; i < kCount; ++i) {
    wanted.port = static_cast<uint16_t>(kFirstEphemeral + (start + i) % kCount);
    // An ephemeral port must be unused, even if its present holder would share it.
    if (auto made = try_claim(wanted, false)) {
      if (reusable) allow_reuse(made);
      return made;
    }
  }
  refuse(EADDRNOTAVAIL, {Reason::kPastLimit, "ephemeral ports", kCount + 1, kCount});
}

std::unique_ptr<Ports::Source> Ports::claim_source(uint16_t space) {
  // Ports are taken round-robin, so that a server does not soon see the same source port twice.
  const auto take = [&](std::shared_ptr<Run> run) {
    const unsigned start = turn_++ % kRunLength;
    const unsigned index = start + std::countr_one(std::rotr(run->taken, static_cast<int>(start)));
    return std::make_unique<Source>(std::move(run), index % kRunLength);
  };
  std::erase_if(runs_, [](const auto& run) { return run.expired(); });
  for (size_t i = runs_.size(); i-- > 0;) {
    if (auto run = runs_[i].lock(); run->space == space && run->taken != UINT32_MAX)
      return take(run);
  }
  const uint64_t start = os::random_bits() % kRuns;
  for (unsigned i = 0; i < kRuns; ++i) {
    const auto first = static_cast<uint16_t>(kFirstSource + (start + i) % kRuns * kRunLength);
    if (os::Fd socket = bind_unless_taken(os::format("hostverbs/ports/{:x}/{}", space, first))) {
      auto run = std::make_shared<Run>(Run{space, first, std::move(socket)});
      runs_.push_back(run);
      return take(run);
    }
  }
  refuse(EADDRNOTAVAIL,
         {Reason::kPastLimit, "source ports", kRuns * kRunLength + 1, kRuns * kRunLength});
}

bool Ports::deliver(const Service& service, const verbs::MadPeer& sender, const verbs::Mad& mad) {
  const Envelope envelope{sender, mad};
  const auto taken_by = [&](const Service& holder) {
    return send(name_of(holder), std::as_bytes(std::span(&envelope, 1)));
  };
  return taken_by(service) || std::ranges::any_of(wider_than(service), taken_by);
}

// Returns false only if no socket has the name. A message that is lost for another reason is
// retransmitted by its Connection.
bool Ports::send(const std::string& name, std::span<const std::byte> message) try {
  auto queue = queued_.find(name);
  if (queue == queued_.end()) {
    if (!sender_) sender_ = os::datagram_socket();
    if (os::send_datagram(sender_, name, message)) return true;
    if (errno != EAGAIN) return errno != ECONNREFUSED;
    // Either the port's queue is full (net.unix.max_dgram_qlen), or our send buffer is full of
    // messages that stopped processes have not read. A new socket that is connected to this port
    // alone avoids the second, and can be polled for room.
    os::Fd socket = os::datagram_socket_to(name);
    if (!socket) return errno != ECONNREFUSED;
    if (os::send_message(socket, message)) return true;
    const auto emptied = [this, name] { queued_.erase(name); };
    queue = queued_.try_emplace(name, loop_, std::move(socket), emptied).first;
  }
  queue->second.push(message);
  return true;
} catch (const std::exception&) {
  return true;
}

void Ports::withdraw(const verbs::MadPeer& sender, const verbs::Mad& mad) {
  const Envelope envelope{sender, mad};
  for (auto& [name, queue] : queued_) queue.withdraw(std::as_bytes(std::span(&envelope, 1)));
}

void Ports::hear(const Binding& claim) {
  // The batch is bounded, so that a busy port does not starve the other sockets.
  for (int i = 0; i < 64; ++i) {
    Envelope envelope;
    const ssize_t size =
        os::receive_message(claim.socket, std::as_writable_bytes(std::span(&envelope, 1)));
    if (size < 0) return;
    if (size != sizeof envelope || os::Clock::now() < claim.listener_expected_by) continue;
    arrival_(claim.listener, envelope.sender, envelope.mad);
  }
}

}  // namespace hv::cm
