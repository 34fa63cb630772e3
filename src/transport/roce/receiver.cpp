#include "transport/roce/receiver.hpp"

namespace hv::roce {
namespace {

using transport::IpcMessage;

// An ACK that covers fewer packets than this may be delayed.
constexpr uint32_t kPromptAck = 12;
constexpr size_t kMaxDelayed = 4096;
// A packet's first byte is its opcode. The opcodes up to this one are RC's sends and writes.
constexpr std::byte kLastRcWrite{0x0b};
constexpr std::byte kRcAck{0x11};

}  // namespace

Receiver::Receiver(verbs::Driver& driver, Shaper& shaper, uint32_t block, const Capture& capture,
                   TimerQueue& timers, DeferredWork& deferred)
    : tx(shaper),
      driver_(driver),
      block_(block),
      capture_(capture),
      timers_(timers),
      deferred_(deferred),
      counters_(driver.shared.wire),
      buffer_(os::Mapping::zeroed(IpcMessage::kLongestBody)) {}

void Receiver::add(Transport& transport) {
  assert(lock.is_locked());
  // Reserve room for every QP, so that the data path allocates nothing.
  const size_t room = std::bit_ceil(transports_.size() + 1);
  touched_.reserve(room);
  ack_due_.reserve(room);
  transports_[transport.qpn()] = &transport;
}

void Receiver::remove(Transport& transport) {
  assert(lock.is_locked());
  flush_acks();
  transports_.erase(transport.qpn());
}

Receiver::Got Receiver::receive(UdpSocket& socket, bool delay_acks) {
  RxBatch batch;
  const UdpSocket::Received received =
      socket.receive({buffer_.data(), IpcMessage::kLongestBody}, batch);
  if (received == UdpSocket::Received::kNothing) return Got::kNothing;
  if (received == UdpSocket::Received::kErrors) return receive_bounces(socket), Got::kOther;
  if (const std::optional<Probe> probe = Probe::in(batch.bytes)) {
    if (batch.flow.source != socket.address()) return Got::kOther;
    defer(probe->asker,
          {.kind = IpcMessage::Kind::kPlace,
           .discovery = probe->discovery,
           .index = be16toh(probe->index),
           .source = socket.address()},
          {});
    return Got::kOther;
  }
  // A sender on this host, or in this cluster, has recorded its packets itself.
  if (capture_ && !capture_.shared() && !driver_.devices.host.knows(batch.flow.source))
    capture_.record(batch);
  const size_t delayed = delayed_.size();
  split(batch, false);
  const Got got = finish_batch(delay_acks);
  return delayed_.size() > delayed ? Got::kQpPackets : got;
}

void Receiver::receive_bounces(UdpSocket& socket) {
  RxBatch batch;
  for (size_t i = 0; i < DeferredWork::kMaxItems &&
                     socket.receive_bounce({buffer_.data(), kLongestPacket}, batch);
       ++i) {
    // A QP finds out by its retry timer, as on an adapter. Only the connection manager acts on an
    // ICMP error.
    const std::optional<Packet> packet = decode(batch.bytes);
    if (!packet || packet->qpn != verbs::kManagementQpn) continue;
    defer(verbs::sender_of(packet->payload), message_for(IpcMessage::Kind::kBounced, batch.flow),
          packet->payload);
  }
}

void Receiver::receive_passed(const RxBatch& batch) {
  split(batch, true);
  finish_batch(false);
}

void Receiver::split(const RxBatch& batch, bool passed) {
  assert(lock.is_locked());
  if (batch.segment == 0) return counters_.malformed.add();
  const size_t packets = (batch.bytes.size() + batch.segment - 1) / batch.segment;
  // A piggybacked ACK is last in its batch. It is handled first, so that the send completes before
  // the reply's receive does.
  const bool ack_last = packets > 1 && batch.bytes[(packets - 1) * batch.segment] == kRcAck &&
                        batch.bytes[0] <= kLastRcWrite;
  std::optional<fabric::Crossing> crossing;
  if (driver_.observers || driver_.links.page()->is_impaired() ||
      driver_.shared.links.any_interface_down) [[unlikely]]
    crossing = crossing_of(batch.flow);
  for (size_t turn = 0; turn < packets; ++turn) {
    const size_t index = ack_last ? (turn + packets - 1) % packets : turn;
    const size_t at = index * batch.segment;
    const Bytes bytes = batch.bytes.subspan(at, std::min(batch.segment, batch.bytes.size() - at));
    if (const std::optional<Packet> packet = decode(bytes); !packet) {
      counters_.malformed.add();
    } else if (!is_intact(batch.flow, static_cast<uint16_t>(index), bytes)) {
      counters_.corrupt.add();
    } else if (crossing && (addressee(*packet) == block_ || addressee(*packet) == 0)) {
      apply_fate(batch, *packet, bytes, passed, *crossing);
    } else {
      dispatch(batch, *packet, bytes, passed);
    }
  }
}

fabric::Crossing Receiver::crossing_of(const Flow& flow) const {
  const fabric::Crossing crossing = driver_.links.inbound(flow.source, flow.destination);
  const bool applied = ShapedMark::is_in(flow.traffic_class) && !crossing.blocked &&
                       ShapedMark::applies_to(flow, driver_);
  return applied ? fabric::Crossing() : crossing;
}

// The link's settings and the observers' faults add up.
void Receiver::apply_fate(const RxBatch& batch, const Packet& packet, Bytes bytes, bool passed,
                          const fabric::Crossing& crossing) {
  const bool has_room = !crossing.takes_time() || delayed_.size() < kMaxDelayed;
  if (!has_room) return counters_.overflow.add();  // Before it can use up any of the rate.
  verbs::Fate fate{crossing.blocked || crossing.loses_packet() ? 0U : 1U, crossing.delay};
  fate.device = driver_.devices.at(batch.flow.destination);
  driver_.observers.tell(&verbs::Observer::decide, fate);
  for (unsigned copy = 0; copy < fate.copies; ++copy) {
    if (fate.delay == os::Duration() && crossing.rate == 0) {
      dispatch(batch, packet, bytes, passed);
    } else {
      delay(batch, bytes, crossing.book(os::Clock::now(), bytes.size()) + fate.delay);
    }
  }
}

bool Receiver::delay(const RxBatch& batch, Bytes bytes, os::Instant until) try {
  if (delayed_.size() == kMaxDelayed) return counters_.overflow.add(), false;
  delayed_.emplace(until, Delayed{batch.flow, batch.block, {bytes.begin(), bytes.end()}});
  if (delayed_.begin()->first == until) timers_.schedule_exactly(*this, until);
  return true;
} catch (const std::bad_alloc&) {
  return counters_.overflow.add(), false;
}

void Receiver::expire() {
  assert(lock.is_locked());
  if (!delayed_.empty()) TimerQueue::await(delayed_.begin()->first);
  const os::Instant now = os::Clock::now();
  while (!delayed_.empty() && delayed_.begin()->first <= now) {
    released_ = delayed_.begin()->first;
    const Delayed late = std::move(delayed_.extract(delayed_.begin()).mapped());
    if (const std::optional<Packet> packet = decode(late.bytes)) {
      dispatch({late.flow, late.bytes, late.bytes.size(), late.block}, *packet, late.bytes, true);
    }
  }
  finish_batch(false);
  if (!delayed_.empty()) timers_.schedule(*this, delayed_.begin()->first);
}

void Receiver::dispatch(const RxBatch& batch, const Packet& packet, Bytes bytes, bool passed) {
  const uint32_t block = addressee(packet);
  const bool management = packet.qpn == verbs::kManagementQpn;
  if (block != block_ && (block != 0 || !management)) {
    if (passed || block == 0) return counters_.foreign.add();
    return defer(block, message_for(IpcMessage::Kind::kForwarded, batch.flow), bytes);
  }
  if (!management) return deliver(batch, packet, bytes);
  counters_.received.add();
  if (batch.block != 0 || packet.type != IBV_QPT_UD || packet.qkey != verbs::kManagementQkey ||
      packet.payload.size() != sizeof(verbs::Mad)) {
    return counters_.foreign.add();
  }
  defer(block_, message_for(IpcMessage::Kind::kMad, batch.flow), packet.payload);
}

void Receiver::deliver(const RxBatch& batch, const Packet& packet, Bytes bytes) {
  using enum PacketResponder::Reception;
  const auto found = transports_.find(packet.qpn);
  Transport* transport = found == transports_.end() ? nullptr : found->second;
  if (transport && transport->held_until > released_ && packet.is_request())
    return void(delay(batch, bytes, transport->held_until));
  const PacketResponder::Reception reception =
      transport ? transport->receive(packet, batch) : kForeign;
  if (reception == kTooEarly) {
    const os::Instant until = os::Clock::now() + PacketResponder::kResizePause;
    if (delay(batch, bytes, until)) transport->held_until = until;
    return;
  }
  counters_.received.add();
  if (reception == kTaken) {
    if (!std::exchange(transport->touched, true)) touched_.push_back(transport);
    return;
  }
  counters_.foreign.add();
  if (transport) return transport->last_ack().answer(packet, batch, tx);
  // Time-wait does not answer once the number has a QP again, since the new peer may use the same
  // PSNs.
  const LastAck* last = time_wait.find(packet.qpn);
  if (last && driver_.shared.qps[index_of(packet.qpn)].type == 0) last->answer(packet, batch, tx);
}

Receiver::Got Receiver::finish_batch(bool delay_acks) {
  // Send READ and atomic responses first. An ACK that overtook one would tell the requester that it
  // was lost.
  tx.flush();
  if (touched_.empty()) return Got::kOther;
  bool prompt = !delay_acks;
  for (Transport* transport : touched_) {
    transport->touched = false;
    const uint32_t packets = transport->publish_ack();
    if (packets > 0 && !std::exchange(transport->has_ack_due, true)) ack_due_.push_back(transport);
    prompt |= packets >= kPromptAck;
  }
  if (prompt || ack_due_.size() >= kPromptAck) flush_acks();
  for (Transport* transport : touched_) transport->run_waiting_qps();
  touched_.clear();
  return Got::kQpPackets;
}

void Receiver::flush_acks() {
  assert(lock.is_locked());
  if (ack_due_.empty()) return;
  for (Transport* transport : ack_due_) transport->add_ack();
  tx.flush();
  for (Transport* transport : ack_due_) {
    transport->has_ack_due = false;
    transport->ack_has_left();
  }
  ack_due_.clear();
}

os::Instant Receiver::flush_last_acks() {
  // Also send the ACKs that another thread has taken to piggyback, since the process may end before
  // that thread sends them.
  for (Transport* transport : ack_due_) {
    const LastAck last = transport->last_ack();
    tx.add(last.route, last.ack);
    transport->ack_has_left();
  }
  flush_acks();
  os::Instant until = time_wait.end();
  for (const auto& [qpn, transport] : transports_)
    until = std::max(until, transport->last_ack().until);
  return until;
}

void Receiver::defer(uint32_t block, const IpcMessage& ipc, Bytes body) {
  if (!deferred_.add(block, ipc, body)) counters_.overflow.add();
}

}  // namespace hv::roce
