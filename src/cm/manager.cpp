#include "cm/manager.hpp"

#include "cm/id.hpp"
#include "os/random.hpp"

namespace hv::cm {
namespace {

using namespace std::chrono_literals;
using verbs::MadPeer;

constexpr unsigned kSerialBits = verbs::MadLayout::kSerialBits;
// Bounds the memory that peers can make this process hold, so communications in time-wait, or not
// yet accepted, count too.
constexpr size_t kMaxCommunications = 1 << 18;
constexpr os::Duration kFirstPause = 8ms;
constexpr os::Duration kFirstPauseOfAHost = 100ms;
constexpr os::Duration kLongestGoodbye = 350ms;  // Time for three DREQs.

Service service_of(const Message& request, const os::Address& address) {
  return {static_cast<uint16_t>(request.service_id >> 16),
          static_cast<uint16_t>(request.service_id), address};
}

}  // namespace

Manager::Communication::Communication(Manager& owner, uint32_t number, const MadPeer& other)
    : manager(owner),
      peer(other),
      connection(*this, number,
                 other.by_wire() && !owner.driver.devices.host.knows(other.theirs)
                     ? kFirstPauseOfAHost
                     : kFirstPause),
      port(other.by_wire() ? owner.driver.router().hold_port(other.ours) : nullptr) {}

void Manager::Communication::send(const Message& message) {
  // The receiver may not know yet what our run's settings are.
  if (manager.driver.links.outbound(peer.ours, peer.theirs).blocked) return;
  const Mad mad = encode(message);
  if (is_request(message.kind)) service = service_of(message, peer.theirs);
  // The REJ of an unanswered REQ names no process, so any process that shares the UDP port may
  // receive it. A listener on this host is sent a copy directly, since its REP may find our UDP
  // port closed and get no answer.
  if (peer.by_wire() && message.kind == Kind::kRej && message.remote_id == 0 &&
      manager.driver.devices.host.knows(peer.theirs)) {
    manager.ports.deliver(service, {peer.block, peer.theirs, peer.ours}, mad);
  }
  if (peer.block != 0) return manager.driver.mads().send(peer, mad);
  // Until the first answer the peer's process is unknown, so the message goes to the listener's
  // port.
  if (is_request(message.kind)) request = mad;
  const bool taken = manager.ports.deliver(service, sender(), mad);
  // If the previous copy was delivered, its answer may still be on the way. So the peer counts as
  // gone only after two failures in a row, or if the first copy fails.
  undeliverable |= !std::exchange(delivered, taken) && !taken;
}

MadPeer Manager::Communication::sender() const {
  return {manager.driver.block(), peer.theirs, peer.ours};
}

void Manager::Communication::report(rdma_cm_event_type event, int status, const Message* cause) {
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

Manager::RequestSource Manager::source_of(const MadPeer& peer, uint32_t id) {
  return {peer.block, peer.by_wire() ? peer.theirs.bytes : os::Address().bytes, id};
}

Manager::Communication& Manager::add(const MadPeer& peer) {
  require_at_most("connections", comms_.size() + 1, kMaxCommunications, ENOMEM);
  uint32_t number = 0;
  do {
    number = driver.block() << kSerialBits | ++serial_ % (1U << kSerialBits);
  } while (comms_.contains(number));
  return *comms_.emplace(number, std::make_unique<Communication>(*this, number, peer))
              .first->second;
}

Manager::Communication& Manager::open(Id& id, const MadPeer& peer) {
  Communication& comm = add(peer);
  comm.id = &id;
  return comm;
}

void Manager::settle(Communication& comm) {
  Connection& connection = comm.connection;
  if (std::exchange(comm.undeliverable, false)) {
    connection.lose_peer(os::Clock::now());
  }
  if (comm.request && connection.state() != Connection::State::kReqSent) {
    ports.withdraw(comm.sender(), *comm.request);
    comm.request.reset();
  }
  if (connection.due() != comm.scheduled) {
    schedule_.erase({comm.scheduled, &comm});
    comm.scheduled = connection.due();
    if (comm.scheduled != os::kNever) schedule_.emplace(comm.scheduled, &comm);
    if (comm.scheduled < timer_due_) timer_.set(timer_due_ = comm.scheduled);
  }
  if (connection.state() != Connection::State::kClosed) return;
  const std::optional<RequestSource> name = std::exchange(comm.listed_as, std::nullopt);
  const std::optional<uint64_t> accepted = connection.accepted_transaction();
  if (name) by_source_.erase(*name);
  comm.port.reset();
  if (!comm.id) comms_.erase(connection.id());
  // As in Linux, a duplicate of a rejected REQ is offered to the program again, since the REJ may
  // have been lost.
  if (name && accepted) past_.add({*name, *accepted}, os::Clock::now());
}

void Manager::expire() {
  const os::Instant now = os::Clock::now();
  // Set first, so that the remaining time-outs are not forgotten if the loop throws.
  timer_.set(timer_due_ = now + kFirstPause);
  while (!schedule_.empty() && schedule_.begin()->first <= now) {
    Communication& comm = *schedule_.begin()->second;
    comm.connection.expire(now);
    settle(comm);
  }
  // At least 1 ms ahead, so that thousands of time-waits do not each wake the thread.
  timer_due_ = schedule_.empty() ? os::kNever : std::max(schedule_.begin()->first, now + 1ms);
  timer_.set(timer_due_);
}

void Manager::hand(Communication& comm, const Message& message) {
  comm.connection.receive(message, os::Clock::now());
  settle(comm);
}

void Manager::answer(const MadPeer& sender, const std::optional<Message>& message) {
  if (message) driver.mads().send(sender, encode(*message));
}

Manager::Communication* Manager::find(const MadPeer& sender, const Message& message) {
  if (message.remote_id == 0) {
    const auto found = by_source_.find(source_of(sender, message.local_id));
    return found == by_source_.end() ? nullptr : found->second;
  }
  const auto found = comms_.find(message.remote_id);
  if (found == comms_.end()) return nullptr;
  Communication& comm = *found->second;
  // The first answer tells which process holds the listener's port.
  if (comm.peer.block == 0 && !sender.by_wire()) comm.peer.block = sender.block;
  return source_of(comm.peer, 0) == source_of(sender, 0) ? &comm : nullptr;
}

// Remembers a REJ that has overtaken its REQ, as it can when another process forwards the REQ.
void Manager::note_stray(const MadPeer& sender, const Message& message) {
  if (message.kind == Kind::kRej && message.remote_id == 0)
    abandoned_.add({source_of(sender, message.local_id), message.transaction}, os::Clock::now());
}

void Manager::receive(const MadPeer& sender, const Mad& mad) {
  const std::optional<Message> message = decode(mad);
  if (!message || driver.devices.is_down_at(sender.ours)) return;
  if (transit_.takes(sender, [this, mad](const MadPeer& late) { receive(late, mad); })) return;
  if (Communication* comm = find(sender, *message)) return hand(*comm, *message);
  // Any process that shares the UDP port may receive a request, and forwards it to the listener.
  if (is_request(message->kind) && sender.by_wire() &&
      ports.deliver(service_of(*message, sender.ours), sender, mad)) {
    return;
  }
  note_stray(sender, *message);
  answer(sender, Connection::answer_stray(*message));
}

bool Manager::awaits_rtu(uint32_t id) const {
  const auto found = comms_.find(id);
  return found != comms_.end() && found->second->connection.state() == Connection::State::kRepSent;
}

void Manager::bounce(const MadPeer& receiver, const Mad& mad) {
  const std::optional<Message> message = decode(mad);
  const auto found = message ? comms_.find(message->local_id) : comms_.end();
  if (found == comms_.end() || source_of(found->second->peer, 0) != source_of(receiver, 0)) return;
  // The bounced MAD may be old, so it counts only if the connection still awaits its answer.
  found->second->undeliverable = found->second->connection.awaits_answer_to(message->kind);
  settle(*found->second);
}

void Manager::say_goodbye() {
  for (const os::Instant end = os::Clock::now() + kLongestGoodbye; os::Clock::now() < end;
       std::this_thread::sleep_for(1ms)) {
    // If exit() was called from a signal handler, the interrupted code may hold the mutex for ever.
    const std::unique_lock control(driver.control, std::try_to_lock);
    if (!control) continue;
    bool waiting = false;
    for (auto next = comms_.begin(); next != comms_.end();) {
      Communication& comm = *next++->second;
      if (!comm.peer.by_wire()) continue;
      comm.silent = true;
      comm.connection.abandon(os::Clock::now());
      waiting |= comm.connection.ending();
      settle(comm);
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
  if (Communication* comm = find(sender, *request)) return hand(*comm, *request);
  if (!is_request(request->kind)) return note_stray(sender, *request);
  verbs::Device* device =
      sender.by_wire() ? driver.devices.with_gid(sender.ours) : driver.devices.at(sender.ours);
  std::optional<Verdict> objection =
      listener && device ? listener->objection_to(*request) : kInvalidServiceId;
  const std::pair name(source_of(sender, request->local_id), request->transaction);
  if (past_.contains(name, os::Clock::now())) objection = kStaleConnection;
  if (objection) {
    if (sender.by_wire()) {
      // An answer to a process that shares the port may come to our socket, and need forwarding.
      borrowed_port_ = driver.router().hold_port(sender.ours);
      returning_.set(os::Clock::now() + kFirstPauseOfAHost);
    }
    return answer(sender, Connection::refusal_of(*request, *objection));
  }
  // The peer retransmits its request, so dropping a copy loses nothing. reach() connects to the
  // peer's process, so that its death is noticed.
  if (!listener || !device || listener->backlog_is_full() || comms_.size() >= kMaxCommunications ||
      !driver.mads().reach(sender.block)) {
    return;
  }
  Communication& comm = add(sender);
  try {
    by_source_.emplace(source_of(sender, request->local_id), &comm);
    comm.id = &listener->spawn(*device, comm, *request);
  } catch (const std::exception&) {
    by_source_.erase(source_of(sender, request->local_id));
    comms_.erase(comm.connection.id());
    throw;
  }
  comm.listed_as = name.first;
  hand(comm, *request);
  if (abandoned_.contains(name, os::Clock::now()))
    hand(comm, {.kind = Kind::kRej, .local_id = request->local_id, .verdict = kTimedOut});
}

void Manager::lose(uint32_t block) {
  if (!transit_.holds(block, {}, [this, block] { end_comms_with(block); })) end_comms_with(block);
}

void Manager::end_comms_with(uint32_t block) {
  for (auto next = comms_.begin(); next != comms_.end();) {
    Communication& comm = *next++->second;
    if (comm.peer.block != block) continue;
    comm.undeliverable = true;
    settle(comm);
  }
}

}  // namespace hv::cm
