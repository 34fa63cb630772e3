#include "transport/roce/target.hpp"

#include <cstring>

#include "device/flush.hpp"
#include "transport/atomics.hpp"
#include "transport/receiving.hpp"

namespace hv::roce {
namespace {

using device::Nak;
using device::Notice;
using device::Outcome;
using mr::Extent;

Fault unmapped(const Extent& extent) {
  return {Reason::kUnmapped, "registered address", extent.address};
}

}  // namespace

Target::Target(device::Qp& qp, const ibv_qp_attr& attr, transport::PostOffice& neighbours)
    : owed(device::requester_type(qp.type())),
      qp_(qp),
      own_(qp.device().shared),
      record_(own_.qps[device::index_of(qp.number())]),
      neighbours_(neighbours),
      peer_qpn_(attr.dest_qp_num),
      responder_(*this, device::requester_type(qp.type()), device::packet_mtu(qp.type(), attr),
                 attr.rq_psn) {}

template <class Work>
void Target::at_home(device::Visit& visit, uint32_t srqn, Work work) {
  device::Device& device = qp_.device();
  const auto run = [&](Home home) {
    if (qp_.type() == IBV_QPT_XRC_RECV) {
      home.fault = device::check_inlet(record_, home.record, srqn);
      if (holds_receive_ != 0 && holds_receive_ != srqn)
        home.fault = {Reason::kBadValue, "remote_srqn", srqn, holds_receive_};
    }
    home_ = &home;
    work();
    home_ = nullptr;
  };
  const Home ours{nullptr, device.segment.view(), device.loop.thread_id(), visit, qp_.number()};
  if (qp_.type() != IBV_QPT_XRC_RECV) [[likely]]
    return run(ours);

  const bool here = device::block_of(srqn) == device::block_of(qp_.number());
  Outcome wait;
  const auto peer = here ? nullptr : neighbours_.find_ready(device::block_of(srqn), wait);
  if (!wait.done()) return;
  if (!here && !peer) return run(ours);  // Which is no inlet.
  device::Visit inner(own_.visits, inner_record_, srqn, 0);
  run({peer.get(), peer ? peer->side().segment : ours.segment,
       peer ? peer->side().thread : ours.thread, inner, srqn});
}

Target::~Target() {
  if (holds_receive_ == 0 || qp_.type() != IBV_QPT_XRC_RECV) return;
  // The SRQ's owner does not know of this QP, and would wait for that receive for ever.
  device::Visit visit(own_.visits, visit_record_, qp_.number(), 0);
  at_home(visit, holds_receive_, [&] {
    if (home_->fault) return;
    queue::Cqe cqe = transport::receive_cqe({.opcode = IBV_WR_SEND}, 0, home_->qpn, receive_, 0);
    transport::mark_passed_on(cqe, qp_.number());
    transport::mark_failed(cqe, {.for_receive = IBV_WC_WR_FLUSH_ERR});
    queue::CqRing ring = inbox();
    if (!ring.closed()) transport::complete_receive(*this, ring, cqe, transport::stamp_for(ring));
  });
}

device::Request Target::request_of(const Packet& packet) const {
  // The responder itself sees to PSNs and packet sizes, and no packet names a connected sender.
  return {.type = device::responder_type(packet.type),
          .opcode = packet.opcode,
          .source_qpn = peer_qpn_,
          .psn = record_.expected_psn,
          .qkey = packet.qkey,
          .mtu = record_.mtu};
}

bool Target::receive(const Packet& packet, const Flow& flow, const Route& route, Outbox& outbox) {
  device::Visit visit(own_.visits, visit_record_, qp_.number(), last_key_);
  const ibv_qp_state state = record_.load_state();
  if (const Fault fault = device::ignores(record_, state, request_of(packet))) {
    if (fault.reason == Reason::kQkeyMismatch) note_drop(packet, fault);
    return false;
  }
  transport::note_arrival(*this, record_, state, qp_.number());
  Turn turn{packet, flow, route, outbox};
  turn_ = &turn;
  at_home(visit, packet.srqn, [&] { responder_.receive(packet); });
  turn_ = nullptr;
  record_.expected_psn = responder_.expected_psn();
  last_key_ = visit.key();
  return true;
}

void Target::notify(Notice notice) {
  if (notice.kind != Notice::Kind::kQp && home_->peer) return home_->peer->notify(notice);
  // Waking a sleeper need not wait for the background thread, unless the CQ has overrun.
  if (notice.kind != Notice::Kind::kCq || qp_.type() == IBV_QPT_XRC_RECV || !qp_.recv_cq().attend())
    qp_.device().later(notice);
}

void Target::note_drop(const Packet& packet, const Fault& fault) {
  qp_.statistics().dropped_packets.add();
  const bool sized = device::is_write(packet.opcode) || packet.opcode == IBV_WR_RDMA_READ;
  ibv_sge size{.length = device::is_atomic(packet.opcode) ? 8
                         : sized                          ? packet.length
                                 : static_cast<uint32_t>(packet.payload.size())};
  ibv_send_wr wr{.sg_list = &size, .num_sge = 1, .opcode = packet.opcode};
  device::aim(wr, packet.address, packet.rkey);
  qp_.observers.tell(&device::QpObserver::rejected, wr, fault);
}

template <class Change>
int Target::change(const Extent& extent, size_t length, Change make) {
  if (home_->peer) return make();
  const auto& observers = qp_.device().observers;
  observers.tell(&device::Observer::changing, os::Range{extent.address, extent.address + length});
  const int error = make();
  observers.tell(&device::Observer::changed);
  return error;
}

Outcome Target::reject(const Nak& nak) {
  if (nak.for_receive == IBV_WC_SUCCESS) note_drop(turn_->packet, nak.fault);
  transport::note_rejection(*this, record_, nak, qp_.number());
  return Outcome::failed(nak.for_requester, nak.fault);
}

Fault Target::resolve(ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, uint64_t length,
                      Extent& extent) {
  return transport::resolve_remote(home_->shared, home_->record, home_->qpn, home_->visit, opcode,
                                   {address, static_cast<uint32_t>(length), rkey}, extent);
}

Outcome Target::admit(const Packet& first) {
  if (const Fault fault = device::finds_invalid(record_, request_of(first))) {
    return reject(device::invalid_request(fault));
  }
  if (home_->fault) return reject(device::invalid_request(home_->fault));
  if (!device::is_write(first.opcode) && first.opcode != IBV_WR_RDMA_READ) return {};
  // The whole range, so that a request that fails has changed nothing.
  Extent extent{};
  const Fault fault = resolve(first.opcode, first.rkey, first.address, first.length, extent);
  return fault ? reject(device::access_error(fault)) : Outcome{};
}

Outcome Target::take_receive() {
  if (home_->fault) return reject(device::invalid_request(home_->fault));
  if (transport::being_resized(home_->segment, home_->record, inbox())) return Outcome::busy();
  const queue::ReceiveList list = receives();
  for (unsigned tries = 0; holds_receive_ == 0; ++tries) {
    if (tries == list.kMaxTries || !list.peek(receive_)) {
      const Outcome outcome = Outcome::not_ready(record_.min_rnr_timer);
      if (!device::is_reliable(qp_.type())) note_drop(turn_->packet, outcome.fault);
      return outcome;
    }
    if (transport::take_receive(*this, list, receive_, home_->qpn)) holds_receive_ = home_->qpn;
  }
  return {};
}

Outcome Target::fill_receive(uint32_t offset, Bytes bytes) {
  const bool datagram = qp_.type() == IBV_QPT_UD;
  if (datagram) offset = device::kGrhSize;
  if (const Fault fault = device::check_room(receive_, uint64_t{offset} + bytes.size())) {
    return finish_receive(turn_->packet,
                          static_cast<uint32_t>(bytes.size()) + (datagram ? 0 : offset),
                          device::receive_error(fault));
  }
  if (datagram) {
    queue::AddressVector address{};
    address.source = turn_->flow.source;
    address.destination = turn_->flow.destination;
    address.hop_limit = kAssumedHopLimit;
    const auto header = device::datagram_header(address, static_cast<uint32_t>(bytes.size()),
                                                device::has_immediate(turn_->packet.opcode));
    if (const Outcome outcome = scatter(0, header); !outcome.done()) return outcome;
  }
  return scatter(offset, bytes);
}

Outcome Target::scatter(uint32_t offset, Bytes bytes) {
  const uint32_t pd = receives().header().pd;
  for (const ibv_sge& sge : std::span(receive_.sges).first(receive_.num_sge)) {
    const uint32_t skipped = std::min(offset, sge.length);
    offset -= skipped;
    const auto size = static_cast<uint32_t>(std::min<size_t>(sge.length - skipped, bytes.size()));
    if (size == 0) continue;
    Extent extent{};
    home_->visit.use(sge.lkey);
    Fault fault =
        transport::resolve_receive(home_->shared, pd, {sge.addr + skipped, size, sge.lkey}, extent);
    if (!fault && mr::system_copy(home_->thread, true, extent.address,
                                  const_cast<std::byte*>(bytes.data()), size) != 0) {
      fault = unmapped(extent);
    }
    if (fault) return finish_receive(turn_->packet, 0, device::receive_error(fault));
    bytes = bytes.subspan(size);
  }
  return {};
}

Outcome Target::complete(const Packet& last, uint32_t length) {
  if (last.opcode == IBV_WR_SEND_WITH_INV) {
    const Nak nak = transport::invalidate(home_->shared, home_->record, home_->qpn, home_->visit,
                                          last.immediate);
    if (nak.fault) return finish_receive(last, length, nak);
  }
  if (device::is_reliable(qp_.type())) {
    // Before the program can see the message, so that its reply finds the ACK to take along.
    turn_->outbox.flush();
    owed.set(responder_.ack_for(last), 0);
  }
  const Outcome outcome = finish_receive(last, length, {});
  if (!outcome.done()) owed.clear();
  return outcome;
}

Outcome Target::finish_receive(const Packet& last, uint32_t length, const Nak& nak) {
  const bool datagram = qp_.type() == IBV_QPT_UD;
  const ibv_send_wr wr{.opcode = last.opcode,
                       .send_flags = last.solicited ? unsigned{IBV_SEND_SOLICITED} : 0,
                       .imm_data = last.immediate};
  queue::Cqe cqe = transport::receive_cqe(wr, datagram ? last.source_qpn : peer_qpn_, home_->qpn,
                                          receive_, length);
  if (datagram) {
    cqe.byte_len += device::kGrhSize;
    cqe.flags |= transport::datagram_flags(turn_->flow.destination);
  }
  if (qp_.type() == IBV_QPT_XRC_RECV) transport::mark_passed_on(cqe, qp_.number());
  if (nak.fault) transport::mark_failed(cqe, nak);
  const Outcome outcome = nak.fault ? reject(nak) : Outcome{};
  holds_receive_ = 0;
  queue::CqRing ring = inbox();
  return transport::complete_receive(*this, ring, cqe, transport::stamp_for(ring))
             ? outcome
             : transport::receiver_overrun();
}

Outcome Target::write(uint32_t rkey, uint64_t address, Bytes bytes) {
  if (home_->fault) return reject(device::invalid_request(home_->fault));
  if (bytes.empty()) return {};
  Extent extent{};
  Fault fault = resolve(IBV_WR_RDMA_WRITE, rkey, address, bytes.size(), extent);
  const auto copy = [&] {
    return mr::system_copy(home_->thread, true, extent.address,
                           const_cast<std::byte*>(bytes.data()), bytes.size());
  };
  if (!fault && change(extent, bytes.size(), copy) != 0) fault = unmapped(extent);
  return fault ? reject(device::access_error(fault)) : Outcome{};
}

Outcome Target::execute(const Packet& packet, uint64_t& before) {
  if (packet.opcode == newer::kWrFlush) {
    const device::Flush flush{packet.rkey, packet.address, packet.length, packet.placement,
                              packet.level};
    home_->visit.use(flush.rkey);
    os::Range bytes;
    Nak nak = flush.resolve(own_, record_.pd, bytes);
    if (!nak.fault && flush.persistent()) nak = device::make_durable(bytes);
    return nak.fault ? reject(nak) : Outcome{};
  }
  if (const Fault fault = device::check_alignment(packet.address)) {
    return reject(device::invalid_request(fault));
  }
  Extent extent{};
  if (const Fault fault = resolve(packet.opcode, packet.rkey, packet.address, 8, extent)) {
    return reject(device::access_error(fault));
  }
  const bool adds = packet.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
  transport::Atomic atomic{packet.opcode, adds ? packet.swap_add : packet.compare, packet.swap_add};
  if (packet.opcode == IBV_WR_ATOMIC_WRITE) std::memcpy(&atomic.swap, packet.payload.data(), 8);
  const int error = change(extent, 8, [&] {
    return execute_atomic(own_, home_->shared, home_->thread, extent, atomic, before);
  });
  if (error == EBUSY) return Outcome::busy();
  return error == 0 ? Outcome{} : reject(device::access_error(unmapped(extent)));
}

Outcome Target::transmit(const Packet& header, uint32_t rkey, uint64_t address, uint32_t size) {
  Packet addressed = header;
  addressed.qpn = peer_qpn_;
  Outbox& outbox = turn_->outbox;
  std::byte* payload = outbox.begin(turn_->route, addressed, size);
  if (size > 0) {
    Extent extent{};
    Fault fault = resolve(IBV_WR_RDMA_READ, rkey, address, size, extent);
    if (!fault && mr::system_copy(home_->thread, false, extent.address, payload, size) != 0)
      fault = unmapped(extent);
    if (fault) return reject(device::access_error(fault));
  }
  outbox.commit();
  // The rest of a read would only follow a gap.
  return outbox.has_lost() ? Outcome::busy() : Outcome{};
}

}  // namespace hv::roce
