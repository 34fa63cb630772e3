#include "transport/roce/packet_responder.hpp"

#include <cstring>

namespace hv::roce {

using transport::Buffers;
using transport::Owner;
using transport::QpView;

PacketResponder::PacketResponder(verbs::Qp& qp, const ibv_qp_attr& attr, transport::IpcSender& ipc)
    : delayed_ack(requester_type(qp.type())),
      qp_(qp),
      own_(qp.driver().shared),
      record_(own_.qps[index_of(qp.number())]),
      ipc_(ipc),
      peer_qpn_(attr.dest_qp_num),
      sequencer_(*this, requester_type(qp.type()), packet_mtu(qp.type(), attr), attr.rq_psn) {
  if (qp.type() == IBV_QPT_XRC_RECV) inner_hint_.emplace(own_.hazards, true);
}

PacketResponder::~PacketResponder() {
  if (inner_hint_) state_.flush_receive(qp_.driver(), *inner_hint_, qp_.number());
}

transport::Request PacketResponder::request_of(const Packet& packet) const {
  // The sequencer checks PSNs and packet sizes, and a connected QP's packets do not name their
  // sender. So those fields get values that pass the responder's rules.
  return {.type = responder_type(packet.type),
          .opcode = packet.opcode,
          .source_qpn = peer_qpn_,
          .psn = record_.expected_psn(),
          .qkey = packet.qkey,
          .mtu = record_.mtu};
}

PacketResponder::Reception PacketResponder::receive(const Packet& packet, const Flow& flow,
                                                    const Route& route, TxBatch& tx) {
  verbs::Driver& driver = qp_.driver();
  shm::Hazard hazard(hint_, qp_.number(), last_key_);
  const QpView target(Owner(driver, &qp_.recv_cq()), qp_.number());

  // An XRC SRQ may belong to another process. If no process owns the SRQ's number, the QP itself
  // stands in for the SRQ, and the responder finds the request invalid.
  std::shared_ptr<transport::Peer> peer;
  std::optional<shm::Hazard> inner;
  std::optional<QpView> xrc_context;
  Outcome greeting;  // kBusy while the SRQ's process has yet to greet us.
  if (inner_hint_) [[unlikely]] {
    const bool here = block_of(packet.srqn) == block_of(qp_.number());
    if (!here) peer = ipc_.find_ready(block_of(packet.srqn), greeting);
    if (greeting.kind == Outcome::Kind::kUnanswered) return Reception::kTaken;
    if (here || peer) {
      inner.emplace(*inner_hint_, packet.srqn, 0);
      xrc_context.emplace(peer ? Owner(driver, *peer) : Owner(driver), packet.srqn);
    }
  }

  // A duplicate READ gets a state of its own while an atomic waits in the request ring. If the READ
  // took the ring over, the atomic would be executed twice.
  std::optional<transport::ResponderState> replay;
  if (state_.holds_ring() && psn_distance(last_psn_, sequencer_.expected_psn()) == 0 &&
      psn_distance(packet.psn, last_psn_) < 0) [[unlikely]]
    replay.emplace();
  transport::ResponderState& state = replay ? *replay : state_;
  transport::Responder responder(state, target, xrc_context ? *xrc_context : target,
                                 inner ? *inner : hazard, qp_.statistics(), this);
  transport::Request request = request_of(packet);
  if (!flow.destination.is_multicast()) request.device = flow.destination.digest();
  if (const Outcome arrived = responder.arrive(request); !arrived.done()) {
    if (arrived.fault.reason == Reason::kQkeyMismatch) note_drop(packet, arrived.fault);
    return arrived.kind == Outcome::Kind::kBusy ? Reception::kTaken : Reception::kForeign;
  }
  const bool datagram = qp_.type() == IBV_QPT_UD;
  responder.message = {
      packet.opcode, datagram ? packet.source_qpn : peer_qpn_, 0, packet.immediate,
      static_cast<uint8_t>((packet.solicited ? queue::Cqe::kSolicited : 0) |
                           (datagram ? transport::datagram_flags(flow.destination) : 0))};
  Turn turn{packet, flow, route, tx, state, responder};
  turn_ = &turn;
  greeting.done() ? sequencer_.receive(packet) : sequencer_.put_off(packet);
  turn_ = nullptr;
  target.progress.expected_psn = sequencer_.expected_psn();
  responder.wake();
  last_key_ = hazard.key();
  return turn.reception;
}

void PacketResponder::refused(const Fault& fault) { note_drop(turn_->packet, fault); }

void PacketResponder::note_drop(const Packet& packet, const Fault& fault) {
  qp_.statistics().dropped_packets.add();
  const bool sized = is_write(packet.opcode) || packet.opcode == IBV_WR_RDMA_READ;
  ibv_sge size{.length = is_atomic(packet.opcode) ? 8
                         : sized                  ? packet.length
                                                  : static_cast<uint32_t>(packet.payload.size())};
  ibv_send_wr wr{.sg_list = &size, .num_sge = 1, .opcode = packet.opcode};
  aim(wr, packet.address, packet.rkey);
  qp_.observers.tell(&verbs::QpObserver::rejected, wr, fault);
}

template <class Step>
Outcome PacketResponder::resumable(uint32_t psn, Step step) {
  transport::ResponderState& state = turn_->state;
  if (&state == &state_ && std::exchange(last_psn_, psn) != psn)
    state.conclude(Outcome::unanswered({}));
  const Outcome outcome = step(turn_->responder);
  state.conclude(outcome);
  turn_->responder.rewind();
  return outcome;
}

Outcome PacketResponder::reject(const transport::Nak& nak) { return turn_->responder.reject(nak); }

Outcome PacketResponder::admit_srq() {
  return inner_hint_ ? turn_->responder.admit_srq(turn_->packet.srqn) : Outcome{};
}

Outcome PacketResponder::admit(const Packet& first) {
  Outcome outcome = turn_->responder.admit(request_of(first));
  if (outcome.done()) outcome = admit_srq();
  if (!outcome.done() || (!is_write(first.opcode) && first.opcode != IBV_WR_RDMA_READ))
    return outcome;
  return turn_->responder.admit_range(first.opcode, {first.address, first.length, first.rkey});
}

Outcome PacketResponder::take_receive() {
  Outcome outcome = admit_srq();
  if (outcome.done()) outcome = turn_->responder.take_receive(false);
  // An adapter hides a resize from the sender, which may have no retries, so the packet waits here.
  // After 100 ms the sender gets RNR NAKs instead, since more silence would use up its retry_cnt.
  constexpr uint32_t kMostPauses = std::chrono::milliseconds(100) / kResizePause;
  if (outcome.kind != Outcome::Kind::kBusy) {
    resize_pauses_ = 0;
  } else if (resize_pauses_ < kMostPauses || !is_reliable(qp_.type())) {
    ++resize_pauses_;
    turn_->reception = Reception::kTooEarly;
    return Outcome::pending();
  }
  if (outcome.kind == Outcome::Kind::kNotReady && !is_reliable(qp_.type())) refused(outcome.fault);
  return outcome;
}

Outcome PacketResponder::fill_receive(uint32_t offset, Bytes bytes) {
  Buffers buffers(bytes);
  auto length = static_cast<uint32_t>(bytes.size());
  std::array<std::byte, verbs::kGrhSize> header;
  if (qp_.type() == IBV_QPT_UD) {
    queue::AddressVector address{};
    address.source = turn_->flow.source;
    address.destination = turn_->flow.destination;
    address.traffic_class = turn_->flow.traffic_class;
    address.hop_limit = kAssumedHopLimit;
    header = verbs::datagram_header(address, length, has_immediate(turn_->packet.opcode));
    buffers.add_front(header);
    length += verbs::kGrhSize;
  }
  turn_->responder.message.length = offset + length;
  return resumable(turn_->packet.psn,
                   [&](auto& responder) { return responder.scatter(buffers, length); });
}

Outcome PacketResponder::complete(const Packet& last, uint32_t length) {
  transport::Responder& responder = turn_->responder;
  if (!is_send(last.opcode)) responder.message.length = length;
  if (const Outcome outcome = responder.invalidate(); !outcome.done()) return outcome;
  if (is_reliable(qp_.type())) {
    // Set the ACK before the program can see the message, so that the program's reply can piggyback
    // it.
    turn_->tx.flush();
    delayed_ack.set(sequencer_.ack_for(last), 0);
  }
  const Outcome outcome = responder.publish();
  if (!outcome.done()) delayed_ack.clear();
  return outcome;
}

Outcome PacketResponder::write(uint32_t rkey, uint64_t address, Bytes bytes) {
  if (const Outcome outcome = admit_srq(); !outcome.done()) return outcome;
  Buffers buffers(bytes);
  return resumable(turn_->packet.psn, [&](auto& responder) {
    return responder.copy(IBV_WR_RDMA_WRITE, {address, static_cast<uint32_t>(bytes.size()), rkey},
                          buffers);
  });
}

Outcome PacketResponder::execute(const Packet& packet, uint64_t& before) {
  if (packet.opcode == newer::kWrFlush) {
    const transport::Flush flush{packet.rkey, packet.address, packet.length, packet.placement,
                                 packet.level};
    return resumable(packet.psn, [&](auto& responder) { return responder.flush(flush); });
  }
  const bool adds = packet.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  mr::Atomic atomic{packet.opcode, adds ? packet.swap_add : packet.compare, packet.swap_add};
  if (packet.opcode == IBV_WR_ATOMIC_WRITE) std::memcpy(&atomic.swap, packet.payload.data(), 8);
  Buffers result(std::as_bytes(std::span(&before, 1)));
  return resumable(packet.psn, [&](auto& responder) {
    return responder.atomic(atomic, packet.rkey, packet.address, result);
  });
}

Outcome PacketResponder::transmit(const Packet& header, uint32_t rkey, uint64_t address,
                                  uint32_t size) {
  Packet addressed = header;
  addressed.qpn = peer_qpn_;
  TxBatch& tx = turn_->tx;
  std::byte* payload = tx.begin(turn_->route, addressed, size);
  if (size > 0) {
    Buffers buffers({payload, size});
    const Outcome read = resumable(header.psn, [&](auto& responder) {
      return responder.copy(IBV_WR_RDMA_READ, {address, size, rkey}, buffers);
    });
    if (!read.done()) return read;
  }
  tx.commit();
  // After a lost packet the requester would discard the rest of the READ, so stop sending it.
  return tx.has_lost() ? Outcome::busy() : Outcome{};
}

}  // namespace hv::roce
