#include "cm/manager.hpp"

#include "cm/id.hpp"
#include "os/random.hpp"

namespace hv::cm {
namespace {

using namespace std::chrono_literals;
using device::Correspondent;

// A communication id is the process's block and a serial number, so it is unique on the host.
constexpr unsigned kSerialBits = 22;
// Calls that are over, or not yet accepted, count too, so this bounds what peers can make us hold.
constexpr size_t kMaxCalls = 1 << 18;
constexpr os::Duration kFirstPause = 8ms;

}  // namespace

Manager::Call::Call(Manager& owner, uint32_t number, const Correspondent& other)
    : manager(owner), peer(other), connection(*this, number, kFirstPause) {}

void Manager::Call::send(const Message& message) {
  device::Link& link = manager.device.link();
  if (is_request(message.kind) && peer.block == 0) {
    const Service service{static_cast<uint16_t>(message.service_id >> 16),
                          static_cast<uint16_t>(message.service_id), peer.theirs};
    undeliverable |=
        !manager.ports.deliver(service, {link.block(), peer.theirs, peer.ours}, encode(message));
  } else if (peer.block != 0) {
    link.send_mad(peer, encode(message));
  }
}

void Manager::Call::report(rdma_cm_event_type event, int status, const Message* cause) {
  if (id) id->report(event, status, cause);
}

Manager::Manager(device::Device& attached, ibv_context* opened, ibv_pd* domain)
    : device(attached),
      context(opened),
      pd(domain),
      ports(device.loop, std::bind_front(&Manager::arrive, this)),
      timer_(device.loop, [this] { expire(); }),
      serial_(static_cast<uint32_t>(os::random_bits())) {
  device.management = this;
}

Manager::Caller Manager::caller(const Correspondent& peer, uint32_t id) {
  return {peer.block, peer.block == 0 ? peer.theirs.bytes : os::Address().bytes, id};
}

Manager::Call& Manager::add(const Correspondent& peer) {
  require_at_most("connections", calls_.size() + 1, kMaxCalls, ENOMEM);
  uint32_t number = 0;
  do {
    number = device.link().block() << kSerialBits | ++serial_ % (1U << kSerialBits);
  } while (calls_.contains(number));
  return *calls_.emplace(number, std::make_unique<Call>(*this, number, peer)).first->second;
}

Manager::Call& Manager::open(Id& id, const Correspondent& peer) {
  Call& call = add(peer);
  call.id = &id;
  return call;
}

void Manager::settle(Call& call) {
  Connection& connection = call.connection;
  if (std::exchange(call.undeliverable, false)) connection.lose_peer(os::Clock::now());
  if (connection.due() != call.scheduled) {
    schedule_.erase({call.scheduled, &call});
    call.scheduled = connection.due();
    if (call.scheduled != os::kNever) schedule_.emplace(call.scheduled, &call);
    if (call.scheduled < timer_due_) timer_.set(timer_due_ = call.scheduled);
  }
  if (connection.state() != Connection::State::kClosed) return;
  if (std::exchange(call.passive, false)) by_caller_.erase(caller(call.peer, connection.peer_id()));
  if (!call.id) calls_.erase(connection.id());
}

void Manager::expire() {
  const os::Instant now = os::Clock::now();
  // If memory runs out below, the rest is not forgotten.
  timer_.set(timer_due_ = now + kFirstPause);
  while (!schedule_.empty() && schedule_.begin()->first <= now) {
    Call& call = *schedule_.begin()->second;
    call.connection.expire(now);
    settle(call);
  }
  // Not sooner, so that thousands of time-waits do not each wake us.
  timer_due_ = schedule_.empty() ? os::kNever : std::max(schedule_.begin()->first, now + 1ms);
  timer_.set(timer_due_);
}

void Manager::hand(Call& call, const Message& message) {
  call.connection.receive(message, os::Clock::now());
  settle(call);
}

void Manager::answer(const Correspondent& sender, const std::optional<Message>& message) {
  if (message) device.link().send_mad(sender, encode(*message));
}

Manager::Call* Manager::find(const Correspondent& sender, const Message& message) {
  if (message.remote_id == 0) {
    const auto found = by_caller_.find(caller(sender, message.local_id));
    return found == by_caller_.end() ? nullptr : found->second;
  }
  const auto found = calls_.find(message.remote_id);
  if (found == calls_.end()) return nullptr;
  Call& call = *found->second;
  // The first answer tells who holds the port.
  if (call.peer.block == 0) call.peer.block = sender.block;
  return call.peer.block == sender.block ? &call : nullptr;
}

void Manager::receive(const Correspondent& sender, const Mad& mad) {
  const std::optional<Message> message = decode(mad);
  if (!message) return;
  if (Call* call = find(sender, *message)) return hand(*call, *message);
  answer(sender, Connection::answer_stray(*message));
}

void Manager::arrive(Id* listener, const Correspondent& sender, const Mad& mad) {
  const std::optional<Message> request = decode(mad);
  if (!request || !is_request(request->kind)) return;
  if (Call* call = find(sender, *request)) return hand(*call, *request);
  const std::optional<Verdict> objection =
      listener ? listener->objection_to(*request) : kInvalidServiceId;
  if (objection) return answer(sender, Connection::refusal_of(*request, *objection));
  // The peer repeats its request, so dropping one loses nothing. Reaching it shows us its death.
  if (!listener || listener->backlog_is_full() || calls_.size() >= kMaxCalls ||
      !device.link().reach(sender.block)) {
    return;
  }
  Call& call = add(sender);
  call.passive = true;
  by_caller_.emplace(caller(sender, request->local_id), &call);
  call.id = &listener->spawn(call, *request);
  hand(call, *request);
}

void Manager::lose(uint32_t block) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    Call& call = *next++->second;
    if (call.peer.block != block) continue;
    call.undeliverable = true;
    settle(call);
  }
}

}  // namespace hv::cm
