#include "cm/manager.hpp"

#include "cm/id.hpp"
#include "os/random.hpp"

namespace hv::cm {
namespace {

using namespace std::chrono_literals;
using verbs::MadPeer;

constexpr unsigned kSerialBits = verbs::MadLayout::kSerialBits;
// Calls that are over, or not yet accepted, count too, so this bounds what peers can make us hold.
constexpr size_t kMaxCalls = 1 << 18;
constexpr os::Duration kFirstPause = 8ms;
constexpr os::Duration kFirstPauseOfAHost = 100ms;
constexpr os::Duration kLongestGoodbye = 350ms;  // Time for three DREQs.

Service service_of(const Message& request, const os::Address& address) {
  return {static_cast<uint16_t>(request.service_id >> 16),
          static_cast<uint16_t>(request.service_id), address};
}

}  // namespace

Manager::Call::Call(Manager& owner, uint32_t number, const MadPeer& other)
    : manager(owner),
      peer(other),
      connection(*this, number,
                 other.by_wire() && !owner.driver.devices.host.knows(other.theirs)
                     ? kFirstPauseOfAHost
                     : kFirstPause),
      port(other.by_wire() ? owner.driver.router().hold_port(other.ours) : nullptr) {}

void Manager::Call::send(const Message& message) {
  // The receiver may not know yet what our run's settings are.
  if (manager.driver.links.outbound(peer.ours, peer.theirs).blocked) return;
  const Mad mad = encode(message);
  if (is_request(message.kind)) service = service_of(message, peer.theirs);
  // The REJ of an unanswered REQ names no process, so any that shares the UDP port may get it. A
  // listener on this host gets a copy, since its REP may find our port closed and draw no answer.
  if (peer.by_wire() && message.kind == Kind::kRej && message.remote_id == 0 &&
      manager.driver.devices.host.knows(peer.theirs)) {
    manager.ports.deliver(service, {peer.block, peer.theirs, peer.ours}, mad);
  }
  if (peer.block != 0) return manager.driver.mads().send(peer, mad);
  // Until the first answer we know only the port.
  if (is_request(message.kind)) request = mad;
  const bool taken = manager.ports.deliver(service, sender(), mad);
  // If the last one was taken, its answer may be waiting, so that gets one more pause.
  undeliverable |= !std::exchange(delivered, taken) && !taken;
}

MadPeer Manager::Call::sender() const { return {manager.driver.block(), peer.theirs, peer.ours}; }

void Manager::Call::report(rdma_cm_event_type event, int status, const Message* cause) {
  if (id && !silent) id->report(event, status, cause);
}

Manager::Manager(verbs::Driver& attached)
    : driver(attached),
      ports(driver.loop, driver.devices, std::bind_front(&Manager::arrive, this)),
      timer_(driver.loop, [this] { expire(); }),
      returning_(driver.loop, [this] { borrowed_port_.reset(); }),
      serial_(static_cast<uint32_t>(os::random_bits())) {
  const std::lock_guard control(driver.control);
  driver.attach(*this);
}

Manager::RequestSource Manager::caller(const MadPeer& peer, uint32_t id) {
  return {peer.block, peer.by_wire() ? peer.theirs.bytes : os::Address().bytes, id};
}

Manager::Call& Manager::add(const MadPeer& peer) {
  require_at_most("connections", calls_.size() + 1, kMaxCalls, ENOMEM);
  uint32_t number = 0;
  do {
    number = driver.block() << kSerialBits | ++serial_ % (1U << kSerialBits);
  } while (calls_.contains(number));
  return *calls_.emplace(number, std::make_unique<Call>(*this, number, peer)).first->second;
}

Manager::Call& Manager::open(Id& id, const MadPeer& peer) {
  Call& call = add(peer);
  call.id = &id;
  return call;
}

void Manager::settle(Call& call) {
  Connection& connection = call.connection;
  if (std::exchange(call.undeliverable, false)) {
    connection.lose_peer(os::Clock::now());
  }
  if (call.request && connection.state() != Connection::State::kReqSent) {
    ports.withdraw(call.sender(), *call.request);
    call.request.reset();
  }
  if (connection.due() != call.scheduled) {
    schedule_.erase({call.scheduled, &call});
    call.scheduled = connection.due();
    if (call.scheduled != os::kNever) schedule_.emplace(call.scheduled, &call);
    if (call.scheduled < timer_due_) timer_.set(timer_due_ = call.scheduled);
  }
  if (connection.state() != Connection::State::kClosed) return;
  const std::optional<RequestSource> name = std::exchange(call.listed_as, std::nullopt);
  const std::optional<uint64_t> accepted = connection.accepted_transaction();
  if (name) by_caller_.erase(*name);
  call.port.reset();
  if (!call.id) calls_.erase(connection.id());
  // As in Linux, a REQ that was rejected is put to the program again, since the REJ may be lost.
  if (name && accepted) past_.add({*name, *accepted}, os::Clock::now());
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

void Manager::answer(const MadPeer& sender, const std::optional<Message>& message) {
  if (message) driver.mads().send(sender, encode(*message));
}

Manager::Call* Manager::find(const MadPeer& sender, const Message& message) {
  if (message.remote_id == 0) {
    const auto found = by_caller_.find(caller(sender, message.local_id));
    return found == by_caller_.end() ? nullptr : found->second;
  }
  const auto found = calls_.find(message.remote_id);
  if (found == calls_.end()) return nullptr;
  Call& call = *found->second;
  // The first answer tells who holds the port.
  if (call.peer.block == 0 && !sender.by_wire()) call.peer.block = sender.block;
  return caller(call.peer, 0) == caller(sender, 0) ? &call : nullptr;
}

// A REQ that another process passes on may be overtaken by its REJ.
void Manager::note_stray(const MadPeer& sender, const Message& message) {
  if (message.kind == Kind::kRej && message.remote_id == 0)
    abandoned_.add({caller(sender, message.local_id), message.transaction}, os::Clock::now());
}

void Manager::receive(const MadPeer& sender, const Mad& mad) {
  const std::optional<Message> message = decode(mad);
  if (!message || driver.devices.is_down_at(sender.ours)) return;
  if (transit_.takes(sender, [this, mad](const MadPeer& late) { receive(late, mad); })) return;
  if (Call* call = find(sender, *message)) return hand(*call, *message);
  // Any process that shares the wire's port may get a request, and passes it on.
  if (is_request(message->kind) && sender.by_wire() &&
      ports.deliver(service_of(*message, sender.ours), sender, mad)) {
    return;
  }
  note_stray(sender, *message);
  answer(sender, Connection::answer_stray(*message));
}

bool Manager::awaits_rtu(uint32_t id) const {
  const auto found = calls_.find(id);
  return found != calls_.end() && found->second->connection.state() == Connection::State::kRepSent;
}

void Manager::bounce(const MadPeer& receiver, const Mad& mad) {
  const std::optional<Message> message = decode(mad);
  const auto found = message ? calls_.find(message->local_id) : calls_.end();
  if (found == calls_.end() || caller(found->second->peer, 0) != caller(receiver, 0)) return;
  // It may have lain long in the socket of a process that was stopped.
  found->second->undeliverable = found->second->connection.awaits_answer_to(message->kind);
  settle(*found->second);
}

void Manager::say_goodbye() {
  for (const os::Instant end = os::Clock::now() + kLongestGoodbye; os::Clock::now() < end;
       std::this_thread::sleep_for(1ms)) {
    // The code that a signal handler's exit interrupted may never let go.
    const std::unique_lock control(driver.control, std::try_to_lock);
    if (!control) continue;
    bool waiting = false;
    for (auto next = calls_.begin(); next != calls_.end();) {
      Call& call = *next++->second;
      if (!call.peer.by_wire()) continue;
      call.silent = true;
      call.connection.abandon(os::Clock::now());
      waiting |= call.connection.ending();
      settle(call);
    }
    if (!waiting) return;
  }
}

void Manager::arrive(Id* listener, const MadPeer& sender, const Mad& mad) {
  const std::optional<Message> request = decode(mad);
  if (!request || request->remote_id != 0 || driver.devices.is_down_at(sender.ours)) return;
  // The listener may be gone by the time that a delayed request is due, so that finds its port
  // anew.
  const auto arrive_late = [this, mad, message = *request](const MadPeer& late) {
    if (!is_request(message.kind)) return arrive(nullptr, late, mad);
    ports.deliver(service_of(message, late.ours), late, mad);
  };
  if (transit_.takes(sender, arrive_late)) return;
  if (Call* call = find(sender, *request)) return hand(*call, *request);
  if (!is_request(request->kind)) return note_stray(sender, *request);
  verbs::Device* device =
      sender.by_wire() ? driver.devices.with_gid(sender.ours) : driver.devices.at(sender.ours);
  std::optional<Verdict> objection =
      listener && device ? listener->objection_to(*request) : kInvalidServiceId;
  const std::pair name(caller(sender, request->local_id), request->transaction);
  if (past_.contains(name, os::Clock::now())) objection = kStaleConnection;
  if (objection) {
    if (sender.by_wire()) {
      // An answer to a process that shares the port may come to our socket, and need forwarding.
      borrowed_port_ = driver.router().hold_port(sender.ours);
      returning_.set(os::Clock::now() + kFirstPauseOfAHost);
    }
    return answer(sender, Connection::refusal_of(*request, *objection));
  }
  // The peer repeats its request, so dropping one loses nothing. Reaching it shows us its death.
  if (!listener || !device || listener->backlog_is_full() || calls_.size() >= kMaxCalls ||
      !driver.mads().reach(sender.block)) {
    return;
  }
  Call& call = add(sender);
  try {
    by_caller_.emplace(caller(sender, request->local_id), &call);
    call.id = &listener->spawn(*device, call, *request);
  } catch (const std::exception&) {
    by_caller_.erase(caller(sender, request->local_id));
    calls_.erase(call.connection.id());
    throw;
  }
  call.listed_as = name.first;
  hand(call, *request);
  if (abandoned_.contains(name, os::Clock::now()))
    hand(call, {.kind = Kind::kRej, .local_id = request->local_id, .verdict = kTimedOut});
}

void Manager::lose(uint32_t block) {
  if (!transit_.holds(block, {}, [this, block] { end_calls_with(block); })) end_calls_with(block);
}

void Manager::end_calls_with(uint32_t block) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    Call& call = *next++->second;
    if (call.peer.block != block) continue;
    call.undeliverable = true;
    settle(call);
  }
}

}  // namespace hv::cm
