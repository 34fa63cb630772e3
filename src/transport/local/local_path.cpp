#include "transport/local/local_path.hpp"

namespace hv::transport {
namespace {

using device::Outcome;

// An awkward device finds out as hardware does, by its retries.
Outcome dead_peer(const device::Qp& qp) {
  constexpr Fault kDead{Reason::kPeerDead, "dest_qp_num"};
  return qp.device().profile.awkward ? Outcome::unanswered(kDead)
                                     : Outcome::failed(IBV_WC_RETRY_EXC_ERR, kDead);
}

}  // namespace

LocalPath::LocalPath(LocalLink& link, device::Qp& qp, std::optional<uint32_t> neighbour)
    : link_(link), qp_(qp), own_(qp.device().shared) {
  if (neighbour) find_peer(device::block_of(*neighbour));
}

Outcome LocalPath::execute(const ibv_send_wr& wr, bool asleep) {
  if (device::is_local(wr.opcode)) [[unlikely]]
    return device::execute_locally(qp_, wr);
  ibv_qp_attr& attr = qp_.attributes();
  const bool datagram = qp_.type() == IBV_QPT_UD;
  const uint32_t qpn = datagram ? wr.wr.ud.remote_qpn & device::kQpnMask : attr.dest_qp_num;
  // Showing the right key from the start saves a fence, and the last one is a good guess.
  const bool one_sided = device::is_write(wr.opcode) || wr.opcode == IBV_WR_RDMA_READ;
  device::Visit visit(own_.visits, visit_record_, qpn, one_sided ? wr.wr.rdma.rkey : last_key_);

  Buffers buffers;
  device::Request request{.type = device::responder_type(qp_.type()),
                          .opcode = wr.opcode,
                          .source_qpn = qp_.number(),
                          .psn = attr.sq_psn,
                          .mtu = device::packet_mtu(qp_.type(), attr)};
  if (const Outcome checked = gather_present(qp_, wr, buffers, request.length); !checked.done())
      [[unlikely]]
    return checked;
  if (datagram) request.qkey = qkey_of(wr, attr);

  const Delivery::Order order{wr, request, qpn,          buffers,         0,
                              0,  asleep,  flush_asked_, qp_.statistics()};
  Outcome outcome = datagram ? send_datagram(visit, order) : deliver(visit, order);
  if (!one_sided) last_key_ = visit.key();
  if (!outcome.done()) [[unlikely]] {
    if (outcome.kind != Outcome::Kind::kNotReady) own_.wants_wake = 1;
    if (device::is_reliable(qp_.type()) || outcome.kind == Outcome::Kind::kBusy ||
        outcome.kind == Outcome::Kind::kApart)
      return outcome;
    qp_.note_drop(outcome.fault);  // Nobody answers these.
  }
  attr.sq_psn = device::psn_after(request);
  return {};
}

[[gnu::noinline]] Outcome LocalPath::send_datagram(device::Visit& visit, Delivery::Order order) {
  const auto& address = *static_cast<const queue::AddressVector*>(order.wr.wr.ud.ah);
  auto header = device::datagram_header(address, order.request.length,
                                        order.wr.opcode == IBV_WR_SEND_WITH_IMM);
  order.buffers.add_front(header);
  order.header_length = header.size();
  const bool bare = !address.global;  // As on InfiniBand, which leaves the header's room unused.
  order.flags =
      bare ? 0 : datagram_flags(header[0] == std::byte{0} ? address.destination : os::Address());
  if (!address.destination.is_multicast()) return deliver(visit, order);
  if (order.qpn != device::kMulticastQpn)
    return Outcome::unanswered(
        {Reason::kNoRoute, "a group, with remote_qpn", order.qpn, device::kMulticastQpn});

  // In the order of their numbers, so that a send that has to wait goes on where it was.
  for (uint32_t qpn; (qpn = link_.next_member(address.destination, served_)) != order.qpn;
       served_ = qpn) {
    Buffers buffers = order.buffers;
    visit.turn_to(qpn);
    const Outcome outcome =
        deliver(visit, {order.wr, order.request, qpn, buffers, order.header_length, order.flags,
                        order.asleep, flush_asked_, order.statistics});
    if (outcome.kind == Outcome::Kind::kBusy) return outcome;
  }
  served_ = 0;
  return {};
}

Outcome LocalPath::deliver(device::Visit& visit, const Delivery::Order& order) {
  const uint32_t block = device::block_of(order.qpn);
  if (!peer_ || peer_block_ != block || peer_->state() != Peer::State::kReady || !peer_->alive())
      [[unlikely]] {
    if (const Outcome found = find_peer(block); !found.done()) return found;
  }
  if (qp_.type() == IBV_QPT_XRC_SEND) [[unlikely]]
    return deliver_to_srq(visit, order);
  return Delivery(own_, *peer_, order, {*peer_, visit, order.qpn}).run();
}

[[gnu::noinline]] Outcome LocalPath::deliver_to_srq(device::Visit& visit,
                                                    const Delivery::Order& order) {
  const uint32_t srqn = order.wr.qp_type.xrc.remote_srqn & device::kQpnMask;
  Outcome wait;
  const std::shared_ptr<Peer> owner = link_.find_ready(device::block_of(srqn), wait);
  if (!wait.done()) return wait;
  // The QP itself is no inlet, so with that in the SRQ's place it refuses the request.
  if (!owner) return Delivery(own_, *peer_, order, {*peer_, visit, order.qpn}).run();
  device::Visit inner(own_.visits, inner_record_, srqn, visit.key());
  return Delivery(own_, *peer_, order, {*owner, inner, srqn}).run();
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
  if (peer_->state() == Peer::State::kApart) {
    // A connected QP gets here only if the peer did not answer while it was being connected.
    return qp_.type() == IBV_QPT_UD ? Outcome{Outcome::Kind::kApart}
                                    : Outcome::unanswered({Reason::kMemoryDenied, "dest_qp_num"});
  }
  return peer_->await_greeting();
}

void LocalPath::drop_dead_peer() {
  if (!peer_ || !peer_->closed()) return;
  peer_died_ = peer_->state() == Peer::State::kReady && qp_.type() != IBV_QPT_UD;
  peer_.reset();
}

}  // namespace hv::transport
