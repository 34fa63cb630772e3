// The steps of using up one of a target's receives, for whoever plays its adapter. An `Owner` is
// that player's view of the target's process: it has token() and notify(Notice).
#pragma once

#include "device/responder.hpp"
#include "device/window.hpp"

namespace hv::transport {

using Payload = std::array<std::byte, queue::kMaxCarried>;

// The caller's visit shows the key.
inline Fault resolve_receive(device::Shared& target, uint32_t pd, const ibv_sge& sge,
                             mr::Extent& extent) {
  const mr::Use use{false, pd, IBV_ACCESS_LOCAL_WRITE | mr::KeyEntry::kLive};
  return target.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent);
}

// Shows the key in the visit first. Hardware does not look at the key of an empty request.
inline Fault resolve_remote(device::Shared& target, const device::QpRecord& qp, uint32_t qpn,
                            device::Visit& visit, ibv_wr_opcode opcode, const ibv_sge& bytes,
                            mr::Extent& extent) {
  if (bytes.length == 0) return {};
  visit.use(bytes.lkey);
  const mr::Use use{true, qp.pd, device::access_needed(opcode) | mr::KeyEntry::kLive, qpn};
  return target.keys.resolve(bytes.lkey, use, bytes.addr, bytes.length, extent);
}

// The last step of a send, once its bytes are in place.
inline device::Nak invalidate(device::Shared& target, const device::QpRecord& qp, uint32_t qpn,
                              device::Visit& visit, uint32_t rkey) {
  visit.use(rkey);
  const Fault fault = device::invalidate_remotely(target, qp.pd, qpn, rkey);
  return fault ? device::late_access_error(fault) : device::Nak{};
}

// The QP's CQ or SRQ is, so nothing can be received for a moment.
inline bool being_resized(os::SegmentView segment, const device::QpRecord& qp,
                          const queue::CqRing& ring) {
  return ring.closed() || queue::ReceiveList::closed(segment, qp.receives);
}

// False if another requester was faster.
template <class Owner>
bool take_receive(Owner& owner, const queue::ReceiveList& list, const queue::Receive& receive,
                  uint32_t qpn) {
  if (!list.take(receive, owner.token(), device::index_of(qpn))) return false;
  if (list.crossed_limit(receive)) [[unlikely]]
    owner.notify({device::Notice::Kind::kSrq, list.header().srq});
  return true;
}

// Of a receive that succeeded.
inline queue::Cqe receive_cqe(const ibv_send_wr& wr, uint32_t source_qpn, uint32_t qpn,
                              const queue::Receive& receive, uint32_t length) {
  const bool written = wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  // The key to invalidate is where an immediate would be.
  const unsigned with = device::has_immediate(wr.opcode)    ? IBV_WC_WITH_IMM
                        : wr.opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV
                                                            : 0;
  const bool solicited = wr.send_flags & IBV_SEND_SOLICITED;
  return {.byte_len = length,
          .imm_data = with != 0 ? wr.imm_data : 0,
          .src_qp = source_qpn,
          .qp_index = device::index_of(qpn),
          .wqe = receive.index(),
          .opcode = static_cast<uint8_t>(written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV),
          .flags = static_cast<uint8_t>(with | (solicited ? queue::Cqe::kSolicited : 0))};
}

inline uint8_t datagram_flags(const os::Address& destination) {
  return IBV_WC_GRH | (destination.is_v4() ? queue::Cqe::kIpv4 : 0);
}

// For a receive of an XRC SRQ, which the QP `qpn` has used up.
inline void mark_passed_on(queue::Cqe& cqe, uint32_t qpn) {
  cqe.src_qp = qpn;
  cqe.flags |= queue::Cqe::kXrc;
}

inline void mark_failed(queue::Cqe& cqe, const device::Nak& nak) {
  cqe.status = static_cast<uint8_t>(nak.for_receive);
  cqe.reason = nak.fault.reason;
  cqe.flags |= queue::Cqe::kSolicited;
}

// Of a receive whose bytes are not carried.
inline Payload stamp_for(const queue::CqRing& ring) {
  return std::bit_cast<Payload>(std::array<uint64_t, 4>{ring.stamped() ? os::ticks() : 0});
}

// The owner polls the slot's line, so all is made ready first and then written in one burst. False
// if the CQ has overrun.
template <class Owner>
bool complete_receive(Owner& owner, queue::CqRing& ring, const queue::Cqe& cqe,
                      const Payload& payload) {
  const auto ring_doorbell = [&] { owner.notify({device::Notice::Kind::kCq, ring.cq()}); };
  const queue::CqRing::Place place = ring.claim(owner.token());
  if (!place.slot) [[unlikely]] {
    ring_doorbell();
    return false;
  }
  place.slot->cqe.assign(cqe);
  for (size_t at = 0; at < payload.size(); at += sizeof(uint64_t)) {
    mr::copy_in_order(&place.slot->payload[at], &payload[at], sizeof(uint64_t));
  }
  queue::CqRing::publish(place);
  ring.notify(cqe.flags & queue::Cqe::kSolicited, ring_doorbell);
  ring.fetch_ahead(place);
  return true;
}

inline device::Outcome receiver_overrun() {
  return device::Outcome::failed(IBV_WC_REM_OP_ERR, {Reason::kCqOverrun, "the receiver's CQ"});
}

// What a request that is about to be served, or rejected, does to the QP itself.

template <class Owner>
void note_arrival(Owner& owner, device::QpRecord& qp, ibv_qp_state state, uint32_t qpn) {
  if (state == IBV_QPS_RTR && qp.type != IBV_QPT_UD && !qp.established) [[unlikely]] {
    qp.established = 1;
    owner.notify({device::Notice::Kind::kQp, qpn});
  }
}

template <class Owner>
void note_rejection(Owner& owner, device::QpRecord& qp, const device::Nak& nak, uint32_t qpn) {
  // UC and UD drop a bad packet, unless it has used up a receive.
  if (!device::is_reliable(qp.type) && nak.for_receive == IBV_WC_SUCCESS) return;
  qp.fail(nak.event);
  owner.notify({device::Notice::Kind::kQp, qpn});
}

}  // namespace hv::transport
