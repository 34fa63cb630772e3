#include "transport/local/local_path.hpp"

#include "transport/local/peer_crossing.hpp"
#include "verbs/mw.hpp"

namespace hv::transport {
namespace {

Outcome dead_peer(const verbs::Qp& qp) {
  constexpr Fault kDead{Reason::kPeerDead, "dest_qp_num"};
  return qp.driver().profile.fails_fast_on_dead_peer ? Outcome::failed(IBV_WC_RETRY_EXC_ERR, kDead)
                                                     : Outcome::unanswered(kDead);
}

}  // namespace

LocalPath::LocalPath(LocalLink& link, verbs::Qp& qp, std::optional<uint32_t> dest_qpn)
    : link_(link), qp_(qp), own_(qp.driver().shared) {
  if (dest_qpn) find_peer(block_of(*dest_qpn));
}

Outcome LocalPath::execute(const ibv_send_wr& wr, bool asleep, Timing timing) {
  if (is_local(wr.opcode)) [[unlikely]]
    return fast_.close(), verbs::execute_locally(qp_, wr);
  Outcome outcome;
  bool cancelled = true;
  for (int tries = 0; cancelled && tries < 4; ++tries)
    outcome = attempt(wr, asleep, timing, cancelled);
  const bool succeeded = outcome.done() || outcome.kind == Outcome::Kind::kCompleted;
  state_.conclude(succeeded ? Outcome{} : outcome);
  const bool in_hand = state_.holds_ring() || state_.receive_of() != 0;
  begun_ = state_.holds_ring() ||
           (outcome.kind == Outcome::Kind::kBusy && (in_hand || state_.moved() != 0));
  const bool connected = qp_.type() == IBV_QPT_RC || qp_.type() == IBV_QPT_UC;
  // Observers must see every WR, so with them the fast path stays closed.
  if (succeeded && connected && !in_hand && peer_ && peer_->state() == Peer::State::kReady &&
      timing == Timing::kUntimed && !qp_.driver().observers) {
    fast_.open(*peer_);
  } else {
    fast_.close();
  }
  return outcome;
}

Outcome LocalPath::attempt(const ibv_send_wr& wr, bool asleep, Timing timing, bool& cancelled) {
  cancelled = false;
  ibv_qp_attr& attr = qp_.attributes();
  const bool datagram = qp_.type() == IBV_QPT_UD;
  const uint32_t qpn = datagram ? wr.wr.ud.remote_qpn & kQpnMask : attr.dest_qp_num;
  // Showing the right key from the start saves a fence, and the last receive's key is a good guess.
  // An XRC QP's owner cannot cancel what we do at an SRQ, so Touch::kDirect makes it wait for us.
  const bool sends = is_send(wr.opcode);
  shm::Hazard hazard(hint_, std::max(qpn, 1U), sends ? last_key_ : rkey_of(wr),
                     qp_.type() == IBV_QPT_XRC_SEND ? shm::Touch::kDirect : shm::Touch::kNothing);
  Buffers buffers;
  Request request{
      .type = responder_type(qp_.type()),
      .opcode = wr.opcode,
      .source_qpn = qp_.number(),
      .psn = attr.sq_psn,
      .mtu = packet_mtu(qp_.type(), attr),
      .device = datagram ? static_cast<const queue::AddressVector*>(wr.wr.ud.ah)->device_digest
                         : uint64_t{qp_.record().dest_device}};
  const Outcome gathered = gather_present(qp_, wr, buffers, request.length);
  if (!gathered.done()) [[unlikely]] {
    const bool responded =
        wr.opcode == IBV_WR_RDMA_READ && (state_.holds_ring() || state_.moved() != 0);
    if (responded || !fails_at_response(wr, gathered)) return gathered;
    buffers = {};
  }
  if (datagram) request.qkey = qkey_of(wr, attr);

  Try now{wr, request, hazard, asleep, timing, RecvInfo::of(wr, qp_.number(), request.length)};
  now.discards = !gathered.done();
  const std::optional<Outcome> resumed = state_.holds_ring() ? resume(now, buffers) : std::nullopt;
  Outcome outcome = resumed    ? *resumed
                    : datagram ? send_datagram(now, qpn, buffers)
                               : send_to(now, qpn, buffers);
  cancelled = now.cancelled;
  if (sends) last_key_ = hazard.key();
  if (!outcome.done() && outcome.kind != Outcome::Kind::kCompleted) [[unlikely]] {
    if (outcome.kind == Outcome::Kind::kPending) return outcome;
    if (outcome.kind != Outcome::Kind::kNotReady && !cancelled) own_.wants_wake = 1;
    if (is_reliable(qp_.type()) || outcome.kind == Outcome::Kind::kBusy ||
        outcome.kind == Outcome::Kind::kUnmapped || outcome.status == IBV_WC_LOC_PROT_ERR)
      return outcome;
    qp_.sq.note_drop(outcome.fault);  // UC and UD get no answer, so they succeed.
    state_.conclude(outcome);
    outcome = {};
  }
  attr.sq_psn = psn_after(request);
  return now.discards ? gathered : outcome;
}

// Goes on with a WR that has waited in the request ring. If the target has executed it, it has
// succeeded, whatever has become of the target since. Gives nothing if the responder has more to
// do.
[[gnu::noinline]] std::optional<Outcome> LocalPath::resume(const Try& now, const Buffers& buffers) {
  const ibv_wr_opcode opcode = now.wr.opcode;
  if (is_send(opcode)) return std::nullopt;
  const Outcome collected = state_.collect(qp_.driver(), buffers, now.request.length);
  if (!collected.done()) return collected;
  if (has_immediate(opcode) || state_.moved() < now.request.length) return std::nullopt;
  if (peer_) {
    const QpView target(Owner(qp_.driver(), *peer_), qp_.attributes().dest_qp_num);
    if (target.word.generation() == generation_) {
      target.progress.expected_psn = psn_after(now.request);
      target.record.peer_traffic.count(opcode, now.request.length);
    }
  }
  return Outcome{};
}

[[gnu::noinline]] Outcome LocalPath::send_datagram(Try& now, uint32_t qpn, Buffers& buffers) {
  const auto& address = *static_cast<const queue::AddressVector*>(now.wr.wr.ud.ah);
  // Read the buffers first, so that a fault in them does not use up another program's receive.
  std::array<std::byte, mtu_bytes(kLargestMtu)> staged;
  if (buffers.cautious()) {
    const Outcome read =
        buffers.read(qp_.driver().regions.memory, staged.data(), now.request.length);
    if (!read.done()) return read;
    buffers = Buffers(std::span(staged).first(now.request.length));
  }
  const auto header =
      verbs::datagram_header(address, now.request.length, now.wr.opcode == IBV_WR_SEND_WITH_IMM);
  buffers.add_front(header);
  now.message.length += static_cast<uint32_t>(header.size());
  // InfiniBand leaves the header's room unused if there is no GRH.
  if (address.global)
    now.message.flags |=
        datagram_flags(header[0] == std::byte{0} ? address.destination : os::Address());
  if (!address.destination.is_multicast()) return send_to(now, qpn, buffers);
  if (qpn != kMulticastQpn)
    return Outcome::unanswered({Reason::kNoRoute, "remote_qpn", qpn, kMulticastQpn});

  if (now.timing == Timing::kUntimed && served_ == 0 && !begun_ &&
      qp_.driver().links.outbound(address.source, address.destination).takes_time())
    return Outcome::pending();

  // Members are served in the order of their QP numbers, so a send that has to wait can go on where
  // it was.
  now.multicast = true;
  for (uint32_t member; (member = link_.next_member(address.destination, served_)) != qpn;
       served_ = member) {
    Buffers copy = buffers;
    now.hazard.turn_to(std::max(member, 1U));
    const Outcome outcome = send_to(now, member, copy);
    if (outcome.kind == Outcome::Kind::kBusy) return outcome;
    state_.conclude(outcome);
  }
  served_ = 0;
  return {};
}

Outcome LocalPath::send_to(Try& now, uint32_t qpn, Buffers& buffers) {
  const uint32_t block = block_of(qpn);
  if (!peer_ || peer_block_ != block || peer_->state() != Peer::State::kReady || !peer_->alive())
      [[unlikely]] {
    if (const Outcome found = find_peer(block); !found.done()) return found;
  }
  if (may_be_impaired(qp_.driver(), *peer_)) [[unlikely]] {
    if (const Outcome crossed = cross(now, qpn); !crossed.done()) return crossed;
  }
  const QpView target(Owner(qp_.driver(), *peer_), qpn);
  generation_ = target.word.generation();
  if (qp_.type() == IBV_QPT_UD && state_.receive_of() != 0 && state_.receive_of() != qpn)
      [[unlikely]] {
    const uint32_t served = served_;
    abandon();
    served_ = served;
  }
  if (qp_.type() != IBV_QPT_XRC_SEND) [[likely]]
    return respond(now, target, target, now.hazard, buffers);

  const uint32_t srqn = now.wr.qp_type.xrc.remote_srqn & kQpnMask;
  Outcome wait;
  const std::shared_ptr<Peer> owner = link_.find_ready(block_of(srqn), wait);
  if (!wait.done()) return wait;
  // No process owns this SRQ number. The QP itself is no SRQ, so the request is invalid.
  if (!owner) return respond(now, target, target, now.hazard, buffers);
  if (!inner_hint_) inner_hint_.emplace(own_.hazards, true);
  shm::Hazard inner(*inner_hint_, srqn, now.hazard.key());
  return respond(now, target, QpView(Owner(qp_.driver(), *owner), srqn), inner, buffers);
}

const queue::AddressVector& LocalPath::address_of(const ibv_send_wr& wr) const {
  return qp_.type() == IBV_QPT_UD ? *static_cast<const queue::AddressVector*>(wr.wr.ud.ah)
                                  : qp_.address();
}

// Gives kDone if the WR reaches the QP now. RC's losses by chance only take time, so Flights sees
// to them.
[[gnu::noinline]] Outcome LocalPath::cross(const Try& now, uint32_t qpn) {
  if (begun_) return {};
  const fabric::Crossing crossing = crossing_to(qp_, address_of(now.wr), *peer_, qpn);
  if (crossing.blocked) return Outcome::unanswered(crossing.blocked);
  const bool untimed = now.timing == Timing::kUntimed && !now.multicast;
  if (is_reliable(qp_.type())) {
    if (2 * crossing.delay > retry_budget(qp_.attributes()))
      return Outcome::unanswered(fabric::kSlowLink);
    return untimed && crossing.any() ? Outcome::pending() : Outcome{};
  }
  if (untimed && crossing.takes_time()) return Outcome::pending();
  for (uint32_t left = packets_of(now.request.length, now.request.mtu); left > 0; --left) {
    if (crossing.loses_packet()) return Outcome::unanswered(fabric::kLossyLink);
  }
  return {};
}

std::optional<fabric::Crossing> LocalPath::crossing_of(const ibv_send_wr& wr) {
  const queue::AddressVector& address = address_of(wr);
  // A multicast is sent once, so only the sender's link decides when.
  if (address.destination.is_multicast())
    return qp_.driver().links.outbound(address.source, address.destination);
  const uint32_t qpn =
      qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn & kQpnMask : qp_.attributes().dest_qp_num;
  if (!find_peer(block_of(qpn)).done()) return std::nullopt;
  return crossing_to(qp_, address, *peer_, qpn);
}

Outcome LocalPath::respond(Try& now, const QpView& target, const QpView& resources,
                           shm::Hazard& hazard, Buffers& buffers) {
  Responder responder(state_, target, resources, hazard, qp_.statistics());
  responder.message = now.message;
  Outcome outcome = responder.arrive(now.request);
  if (outcome.done()) outcome = responder.admit(now.request);
  if (outcome.done() && now.request.type == IBV_QPT_XRC_RECV)
    outcome = responder.admit_srq(now.wr.qp_type.xrc.remote_srqn & kQpnMask);
  if (outcome.done()) outcome = run(responder, now, buffers);
  if ((outcome.done() || outcome.kind == Outcome::Kind::kCompleted) &&
      now.request.type != IBV_QPT_UD)
    target.progress.expected_psn = psn_after(now.request);
  responder.wake();
  now.cancelled = responder.cancelled();
  return outcome;
}

Outcome LocalPath::run(Responder& responder, const Try& now, Buffers& buffers) {
  const ibv_send_wr& wr = now.wr;
  const ibv_sge remote{wr.wr.rdma.remote_addr, now.request.length, wr.wr.rdma.rkey};
  if (wr.opcode == IBV_WR_RDMA_READ && now.discards)
    return responder.admit_range(wr.opcode, remote);
  if (wr.opcode == IBV_WR_RDMA_WRITE || wr.opcode == IBV_WR_RDMA_READ)
    return responder.copy(wr.opcode, remote, buffers);
  if (wr.opcode == newer::kWrFlush) return responder.flush(Flush::of(wr));
  if (is_one_instruction(wr.opcode)) {
    mr::Atomic atomic{wr.opcode, wr.wr.atomic.compare_add, wr.wr.atomic.swap};
    const Outcome read = wr.opcode == IBV_WR_ATOMIC_WRITE
                             ? buffers.read(qp_.driver().regions.memory,
                                            reinterpret_cast<std::byte*>(&atomic.swap), 8)
                             : Outcome{};
    return read.done() ? responder.atomic(atomic, rkey_of(wr), remote_address_of(wr), buffers)
                       : read;
  }

  const bool sends = is_send(wr.opcode);
  // A thread that sends to its own process may next poll only the receiver's CQ, which would not
  // retry this WR.
  const bool asleep = is_reliable(qp_.type()) && (now.asleep || &peer_->side().shared == &own_);
  Outcome outcome = sends ? Outcome{} : responder.admit_range(wr.opcode, remote);
  if (outcome.done()) outcome = responder.take_receive(asleep);
  if (outcome.done()) {
    const bool is_long = now.request.length > shm::RequestRing::kLongestRequest;
    outcome = sends ? responder.send(buffers, is_long && is_streaming())
                    : responder.copy(wr.opcode, remote, buffers);
  }
  if (outcome.done()) outcome = responder.invalidate();
  if (!outcome.done()) return outcome;
  return now.multicast || now.timing == Timing::kArrived
             ? responder.publish()
             : qp_.sq.complete_with(wr, [&] { return responder.publish(); });
}

// True if nothing has come from the peer since the last call, so that this is a stream and no
// ping-pong.
bool LocalPath::is_streaming() {
  const uint32_t psn = own_.qps[index_of(qp_.number())].expected_psn();
  return std::exchange(heard_, psn) == psn;
}

void LocalPath::abandon() {
  fast_.close();
  state_.conclude(Outcome::failed(IBV_WC_WR_FLUSH_ERR, {}));
  begun_ = false;
  served_ = 0;
  // A connected peer's receive is used by our next message, or ends with the peer's QP: it is
  // flushed, or goes back to its SRQ.
  if (state_.receive_of() == 0 || qp_.type() == IBV_QPT_RC || qp_.type() == IBV_QPT_UC) return;
  if (!inner_hint_) inner_hint_.emplace(own_.hazards, true);
  state_.flush_receive(qp_.driver(), *inner_hint_,
                       qp_.type() == IBV_QPT_UD ? 0 : qp_.attributes().dest_qp_num);
}

[[gnu::noinline]] Outcome LocalPath::find_peer(uint32_t block) {
  drop_dead_peer();
  if (peer_died_) return dead_peer(qp_);
  if (!peer_ || peer_block_ != block) {
    Fault why;
    peer_block_ = block;
    peer_ = link_.find(block, why);
    if (!peer_) return Outcome::unanswered(why);
  }
  if (peer_->state() == Peer::State::kReady) return peer_->alive() ? Outcome{} : dead_peer(qp_);
  if (peer_->state() == Peer::State::kUnmapped) {
    // A connected QP is about to get another path.
    return qp_.type() == IBV_QPT_UD ? Outcome{Outcome::Kind::kUnmapped} : Outcome::busy();
  }
  // One destination that is stopped must not hold up a UD QP's others for ever. Its datagrams then
  // wait in its socket.
  const bool overdue =
      qp_.type() == IBV_QPT_UD && peer_->await_greeting().kind != Outcome::Kind::kBusy;
  return overdue ? Outcome{Outcome::Kind::kUnmapped} : Outcome::busy();
}

void LocalPath::drop_dead_peer() {
  if (!peer_ || !peer_->closed()) return;
  peer_died_ = peer_->state() == Peer::State::kReady && qp_.type() != IBV_QPT_UD;
  fast_.close();
  peer_.reset();
}

}  // namespace hv::transport
