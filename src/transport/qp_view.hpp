// One incarnation of a responder's QP, as the thread that executes a request sees it. The responder
// and the fast path share these steps.
#pragma once

#include "transport/owner.hpp"
#include "transport/rules/responder_rules.hpp"

namespace hv::transport {

// What a receive's CQE says of the message that used it up.
struct RecvInfo {
  static RecvInfo of(const ibv_send_wr& wr, uint32_t source_qpn, uint32_t length) {
    return {wr.opcode, source_qpn, length, wr.imm_data,
            wr.send_flags & IBV_SEND_SOLICITED ? queue::Cqe::kSolicited : uint8_t{0}};
  }

  ibv_wr_opcode opcode;
  uint32_t source_qpn;
  uint32_t length;     // Includes a datagram's GRH.
  uint32_t immediate;  // Or the rkey to invalidate.
  uint8_t flags;       // As in queue::Cqe.
};

inline uint8_t datagram_flags(const os::Address& destination) {
  return IBV_WC_GRH | (destination.is_v4() ? queue::Cqe::kIpv4 : 0);
}

// The caller's hazard pointer shows the QP, at construction and in every call. That guards it, in
// place of a lock.
struct QpView {
  QpView(const Owner& its_owner, uint32_t number)
      : owner(its_owner),
        qpn(number),
        record(owner.shared().qps[index_of(qpn)]),
        word(record.load_word()),
        tag(word.tag(qpn)),
        progress(record.progress[word.incarnation()]),
        consumption(record.consumption[word.incarnation()]),
        cq_offset(record.load_cq()),
        receives_offset(record.receives) {
    // The offsets must be of the generation in `word`, since only that generation's queues are kept
    // for a straggler. So read the word again. Acquire: orders that read after the offsets. Pairs
    // with the fence in Rq::make_queue().
    std::atomic_thread_fence(std::memory_order_acquire);
    if (record.load_word().generation() != word.generation()) word = word.in(IBV_QPS_RESET);
  }

  [[nodiscard]] bool can_receive() const { return shm::QpRecord::can_receive(word.state()); }
  [[nodiscard]] queue::CqRing cq() const { return {owner.segment(), cq_offset}; }
  [[nodiscard]] queue::ReceiveList receives() const { return {owner.segment(), receives_offset}; }
  // True while the QP's CQ or SRQ is being resized. The sender retries.
  [[nodiscard]] bool being_resized() const {
    return cq().closed() || queue::ReceiveList::closed(owner.segment(), receives_offset);
  }

  // Takes a receive WQE. False if another requester was faster.
  [[nodiscard]] bool take(const queue::ReceiveList& list, queue::Cursor receive) const {
    if (!list.take(receive, owner.token(), tag)) [[unlikely]]
      return false;
    if (list.crossed_limit(receive)) [[unlikely]]
      owner.notify({verbs::WakeUp::Kind::kSrq, list.header().srq});
    return true;
  }

  [[nodiscard]] queue::Cqe cqe_for(const RecvInfo& message, queue::Cursor receive) const {
    const unsigned with = has_immediate(message.opcode)            ? IBV_WC_WITH_IMM
                          : message.opcode == IBV_WR_SEND_WITH_INV ? IBV_WC_WITH_INV
                                                                   : 0;
    const bool written = message.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    return {.byte_len = message.length,
            .imm_data = with != 0 ? message.immediate : 0,
            .src_qp = message.source_qpn,
            .qp_tag = tag,
            .wqe = receive.index(),
            .opcode = static_cast<uint8_t>(written ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV),
            .flags = static_cast<uint8_t>(message.flags | with)};
  }

  // For a requester whose hazard pointer was cancelled while it published a CQE: true if the QP may
  // have been flushed without that CQE. If the CQE has a payload for `buffer`, whose MR has gone,
  // this fails the QP, as the owner would on finding the CQE. With no payload, `buffer.lkey` is 0.
  [[nodiscard]] bool has_missed_cqe(const ibv_sge& buffer) const {
    // Relaxed: only the count is used.
    const auto unconsumed = [&] {
      return consumption.consumed.load(std::memory_order_relaxed) < progress.produced;
    };
    const mr::Use use = use_for(IBV_WR_SEND, receives().header().pd, qpn);
    mr::Extent extent{};
    if (buffer.lkey != 0 && owner.shared().keys.resolve(buffer.lkey, use, buffer.addr, 0, extent) &&
        unconsumed()) {
      owner.shared().fail(record, word, std::nullopt);
      owner.notify({verbs::WakeUp::Kind::kQp, qpn});
      return true;
    }
    const shm::StateWord now = record.load_word();
    return (!shm::QpRecord::can_receive(now.state()) || now.generation() != word.generation()) &&
           unconsumed();
  }

  const Owner owner;
  const uint32_t qpn;
  shm::QpRecord& record;
  shm::StateWord word;
  const uint16_t tag;
  shm::Progress& progress;
  shm::Consumption& consumption;
  const uint32_t cq_offset;
  const uint32_t receives_offset;
};

}  // namespace hv::transport
