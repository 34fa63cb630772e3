// From a socket to a QP, the connection manager, or the process that a packet is really for.
#include "transport/roce/wire.hpp"

namespace hv::roce {
namespace {

using transport::Letter;

// An ACK for fewer packets may wait for a request to piggyback it.
constexpr uint32_t kPromptAck = 12;
constexpr size_t kMaxErrands = 4096;
constexpr int kBatchesAtATime = 64;
// A packet's first byte is its opcode. RC's sends and writes come first.
constexpr std::byte kLastRcWrite{0x0b};
constexpr std::byte kRcAck{0x11};

Letter letter_for(Letter::Kind kind, const Flow& flow) {
  return {.kind = kind,
          .source_port = flow.source_port,
          .source = flow.source,
          .destination = flow.destination};
}

}  // namespace

bool Wire::receive(UdpSocket& socket, bool holds_acks) {
  const std::span buffer(buffer_.data(), Letter::kLongestBody);
  RxBatch batch;
  const UdpSocket::Received received = socket.receive(buffer, batch);
  if (received == UdpSocket::Received::kNothing) return false;
  if (received == UdpSocket::Received::kErrors) {
    take_bounces(socket);
  } else if (const std::optional<Probe> probe = Probe::in(batch.bytes)) {
    if (batch.flow.source == socket.address()) {
      leave_errand(probe->asker,
                   {.kind = Letter::Kind::kPlace,
                    .discovery = probe->discovery,
                    .index = be16toh(probe->index),
                    .source = socket.address()},
                   {});
    }
  } else {
    // What a process of this host sends, it records itself.
    if (capture_ && !device_.port.had_address(batch.flow.source)) capture_.record(batch);
    if (!polled_alone_) busiest_ = &socket;
    take(batch, false);
    settle(holds_acks);
    if (&socket == busiest_ && !touched_.empty()) heat();
    touched_.clear();
  }
  return true;
}

void Wire::take_bounces(UdpSocket& socket) {
  RxBatch batch;
  for (size_t i = 0;
       i < kMaxErrands && socket.receive_bounce({buffer_.data(), kLongestPacket}, batch); ++i) {
    // A QP learns by its timer, as on an adapter. Only the connection manager wants to know now.
    const std::optional<Packet> packet = decode(batch.bytes);
    if (!packet || packet->qpn != device::kManagementQpn) continue;
    leave_errand(device::sender_of(packet->payload), letter_for(Letter::Kind::kBounced, batch.flow),
                 packet->payload);
  }
}

void Wire::drain(UdpSocket& socket) {
  int batches = 0;
  while (batches < kBatchesAtATime && receive(socket, true)) ++batches;
  // A send may have taken the error that announced these.
  if (batches == 0) take_bounces(socket);
  flush_acks();
}

void Wire::take(const RxBatch& batch, bool forwarded) {
  if (batch.segment == 0) return counters_.malformed.add();
  const size_t packets = (batch.bytes.size() + batch.segment - 1) / batch.segment;
  // An ACK comes behind the request that piggybacked it, but its completion belongs before.
  const bool ack_last = packets > 1 && batch.bytes[(packets - 1) * batch.segment] == kRcAck &&
                        batch.bytes[0] <= kLastRcWrite;
  for (size_t turn = 0; turn < packets; ++turn) {
    const size_t index = ack_last ? (turn + packets - 1) % packets : turn;
    const size_t at = index * batch.segment;
    const Bytes bytes = batch.bytes.subspan(at, std::min(batch.segment, batch.bytes.size() - at));
    if (const std::optional<Packet> packet = decode(bytes); !packet) {
      counters_.malformed.add();
    } else if (!is_intact(batch.flow, static_cast<uint16_t>(index), bytes)) {
      counters_.corrupt.add();
    } else if (device_.observers && (addressee(*packet) == block_ || addressee(*packet) == 0)) {
      take_as_fated(batch, *packet, bytes, forwarded);
    } else {
      take(batch, *packet, bytes, forwarded);
    }
  }
}

void Wire::take_as_fated(const RxBatch& batch, const Packet& packet, Bytes bytes, bool forwarded) {
  device::Fate fate{device_.port_down ? 0U : 1U};
  device_.observers.tell(&device::Observer::decide, fate);
  for (unsigned copy = 0; copy < fate.copies; ++copy) {
    if (fate.delay == os::Duration()) {
      take(batch, packet, bytes, forwarded);
    } else if (delayed_.size() < kMaxErrands) {
      const os::Instant due = os::Clock::now() + fate.delay;
      delayed_.emplace(due, Delayed{batch.flow, batch.block, {bytes.begin(), bytes.end()}});
      wake_at(due);
    }
  }
}

os::Instant Wire::release_delayed(os::Instant now) {
  const std::lock_guard held(receiving_);
  if (delayed_.empty()) return os::kNever;
  while (!delayed_.empty() && delayed_.begin()->first <= now) {
    const Delayed late = std::move(delayed_.extract(delayed_.begin()).mapped());
    if (const std::optional<Packet> packet = decode(late.bytes)) {
      take({late.flow, late.bytes, late.bytes.size(), late.block}, *packet, late.bytes, true);
    }
  }
  settle(false);
  touched_.clear();
  return delayed_.empty() ? os::kNever : delayed_.begin()->first;
}

void Wire::take(const RxBatch& batch, const Packet& packet, Bytes bytes, bool forwarded) {
  const uint32_t block = addressee(packet);
  const bool management = packet.qpn == device::kManagementQpn;
  if (block != block_ && (block != 0 || !management)) {
    if (forwarded || block == 0) return counters_.foreign.add();
    return leave_errand(block, letter_for(Letter::Kind::kForwarded, batch.flow), bytes);
  }
  counters_.received.add();
  if (management) {
    if (batch.block != 0 || packet.type != IBV_QPT_UD || packet.qkey != device::kManagementQkey ||
        packet.payload.size() != sizeof(device::Mad)) {
      return counters_.foreign.add();
    }
    return leave_errand(block_, letter_for(Letter::Kind::kMad, batch.flow), packet.payload);
  }

  const auto found = transports_.find(packet.qpn);
  if (found != transports_.end() && found->second->receive(packet, batch, answers_)) {
    if (std::ranges::find(touched_, found->second) == touched_.end())
      touched_.push_back(found->second);
    return;
  }
  counters_.foreign.add();
  // Briefly, and not for a QP that is being connected anew, whose peer may use the same PSNs again.
  if (found != transports_.end()) {
    Transport& failed = *found->second;
    if (os::Clock::now() < failed.last_request + failed.linger()) {
      answer_duplicate(failed.route(), failed.last_ack(), packet, batch);
    }
  } else if (const auto ghost = ghosts_.find(packet.qpn);
             ghost != ghosts_.end() && device_.shared.qps[device::index_of(packet.qpn)].type == 0) {
    answer_duplicate(ghost->second.route, ghost->second.ack, packet, batch);
  }
}

// For a QP that has ended since it executed the request.
void Wire::answer_duplicate(const Route& route, const Packet& ack, const Packet& packet,
                            const RxBatch& batch) {
  if (packet.type == ack.type && device::is_reliable(ack.type) && packet.is_request() &&
      packet.wants_ack && !device::is_answered(packet.opcode) && ack.msn > 0 &&
      route.leads_back(batch) && psn_distance(packet.psn, ack.psn) <= 0) {
    answers_.add(route, ack);
  }
}

void Wire::settle(bool holds_acks) {
  // Responses go first: an ACK that overtook one would say that it was lost.
  if (!touched_.empty()) answers_.flush();
  bool prompt = !holds_acks;
  for (Transport* transport : touched_) {
    const uint32_t packets = transport->publish_ack();
    if (packets == 0) continue;
    if (transport->linger() > os::Duration()) transport->last_request = os::Clock::now();
    if (!std::exchange(transport->owing, true)) owing_.push_back(transport);
    prompt |= packets >= kPromptAck;
  }
  if (prompt) flush_acks();
  answers_.flush();
}

void Wire::flush_acks() {
  for (Transport* transport : owing_) transport->add_ack(answers_);
  answers_.flush();
  for (Transport* transport : owing_) {
    transport->owing = false;
    transport->ack_has_left();
  }
  owing_.clear();
}

void Wire::leave_errand(uint32_t block, const Letter& letter, Bytes body) {
  if (errands_.size() == kMaxErrands) return counters_.overflow.add();
  try {
    errands_.push_back({letter, {body.begin(), body.end()}, block});
  } catch (const std::bad_alloc&) {
    return counters_.overflow.add();
  }
  has_errands_ = true;
  if (errands_.size() == 1) wake_at(os::Instant());
}

void Wire::run_errands() {
  std::vector<Errand> errands;
  {
    const std::lock_guard held(receiving_);
    errands.swap(errands_);
    has_errands_ = false;
  }
  for (const Errand& errand : errands) {
    const Letter& letter = errand.letter;
    if (errand.block == block_) {
      run(block_, letter, errand.body);
    } else if (letter.kind == Letter::Kind::kForwarded) {
      forward(errand.block, letter, errand.body);
    } else {
      const bool answered = post_.post(errand.block, letter, errand.body);
      const auto opening = openings_.find(letter.source);
      if (answered && letter.kind == Letter::Kind::kPlace && opening != openings_.end()) {
        opening->second.socket.lock()->steering.neighbours.insert(errand.block);
      }
    }
  }
}

void Wire::look_for_others(UdpSocket& socket) {
  socket.steering.note_others();
  wake_at(socket.steering.attend(socket, block_, os::Clock::now()));
}

void Wire::forward(uint32_t block, const Letter& letter, Bytes body) {
  const auto opening = openings_.find(letter.destination);
  if (opening == openings_.end()) return;
  if (post_.post(block, letter, body)) {
    look_for_others(*opening->second.socket.lock());
  } else if (const auto packet = decode(body);
             packet && packet->qpn == device::kManagementQpn && !device_.link().reach(block)) {
    // Its process is gone, and its peer is owed the answer for an unknown connection.
    Letter orphan = letter;
    orphan.kind = Letter::Kind::kMad;
    run(block_, orphan, packet->payload);
  }
}

void Wire::run(uint32_t block, const Letter& letter, Bytes body) {
  if (letter.kind == Letter::Kind::kLeft) {
    // The socket that took its index would get packets only by chance.
    for (const auto& [address, opening] : openings_) {
      const std::shared_ptr<UdpSocket> socket = opening.socket.lock();
      if ((letter.source == address || letter.source.is_unspecified()) &&
          socket->steering.neighbours.erase(block) > 0) {
        look_for_others(*socket);
      }
    }
    return;
  }
  if (letter.kind == Letter::Kind::kPlace) {
    const auto opening = openings_.find(letter.source);
    if (opening == openings_.end()) return;
    const std::shared_ptr<UdpSocket> socket = opening->second.socket.lock();
    socket->steering.hear(*socket, block_, block, letter.discovery, letter.index);
    steered_.notify_all();
    return;
  }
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

void Wire::hear(uint32_t block, bool trusted, const Letter& letter, Bytes body) {
  const bool direct = letter.kind == Letter::Kind::kPackets;
  if (!direct && !trusted) return;
  if (!direct && letter.kind != Letter::Kind::kForwarded) return run(block, letter, body);
  // Another process's open port is no way in to ours.
  if (!direct && !openings_.contains(letter.destination)) return;
  const std::lock_guard held(receiving_);
  take({{letter.source, letter.destination, letter.source_port},
        body,
        direct ? letter.segment : body.size(),
        direct ? block : 0},
       true);
  settle(false);
  touched_.clear();
}

}  // namespace hv::roce
