// The steps of using up one of the target's receives, for Delivery and Shortcut alike.
#pragma once

#include "link/local/peer.hpp"

namespace hv::local {

using Payload = std::array<std::byte, queue::kMaxCarried>;

// The caller's visit shows the key.
inline Fault resolve_receive(device::Shared& target, uint32_t pd, const ibv_sge& sge,
                             memory::Extent& extent) {
  const memory::Use use{false, pd, IBV_ACCESS_LOCAL_WRITE | memory::KeyEntry::kLive};
  return target.keys.resolve(sge.lkey, use, sge.addr, sge.length, extent);
}

// False if another requester was faster.
inline bool take_receive(Peer& peer, const queue::ReceiveList& list, const queue::Receive& receive,
                         uint32_t qpn) {
  if (!list.take(receive, peer.side().token, device::index_of(qpn))) return false;
  if (list.crossed_limit(receive)) [[unlikely]]
    peer.notify({device::Notice::Kind::kSrq, list.header().srq});
  return true;
}

// Of a receive that succeeded.
inline queue::Report receive_report(const ibv_send_wr& wr, uint32_t source_qpn, uint32_t qpn,
                                    const queue::Receive& receive, uint32_t length) {
  const bool written = wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  const bool immediate = written || wr.opcode == IBV_WR_SEND_WITH_IMM;
  const bool solicited = wr.send_flags & IBV_SEND_SOLICITED;
  return {.byte_len = length,
          .imm_data = immediate ? wr.imm_data : 0,
          .src_qp = source_qpn,
          .qp_index = device::index_of(qpn),
          .descriptor = receive.index(),
          .opcode = static_cast<uint8_t>(written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV),
          .flags = static_cast<uint8_t>((immediate ? IBV_WC_WITH_IMM : 0) |
                                        (solicited ? queue::Report::kSolicited : 0))};
}

// The owner polls the slot's line, so all is made ready first and then written in one burst. False
// if the CQ has overrun.
inline bool complete_receive(Peer& peer, queue::Inbox& ring, const queue::Report& report,
                             const Payload& payload) {
  const auto ring_doorbell = [&] { peer.notify({device::Notice::Kind::kCq, ring.cq()}); };
  const queue::Inbox::Place place = ring.claim(peer.side().token);
  if (!place.slot) [[unlikely]] {
    ring_doorbell();
    return false;
  }
  place.slot->report.assign(report);
  place.slot->payload = payload;
  queue::Inbox::publish(place);
  ring.notify(report.flags & queue::Report::kSolicited, ring_doorbell);
  return true;
}

inline device::Outcome receiver_overrun() {
  return device::Outcome::failed(IBV_WC_REM_OP_ERR, {Reason::kCqOverrun, "the receiver's CQ"});
}

}  // namespace hv::local
