#include "check/tracer.hpp"

#include <rdma/rdma_cma.h>

#include "os/format.hpp"
#include "verbs/async_event.hpp"
#include "verbs/device.hpp"
#include "verbs/qp.hpp"

namespace hv::check {
namespace {

using Traced = TraceRecord::Kind;

// An SRQ goes by its handle, which outlasts a resize.
void name_queue(TraceRecord& record, const queue::ReceiveQueue& queue) {
  record.srq = queue.shape().srq;
  record.rq = record.srq != 0 ? 0 : queue.offset();
}

// The send lock guards `messages_sent_`, and the receive CQ's lock guards `messages_received_`.
class QpTracer final : public verbs::QpObserver {
 public:
  QpTracer(CollectorClient& collector, verbs::Qp& qp) : collector_(collector), qp_(qp) {
    add_with_receive_queue({.kind = Traced::kQpCreated});
  }

  void posting(const ibv_send_wr& wr, uint32_t count) override {
    const bool takes_receive = is_send(wr.opcode) || has_immediate(wr.opcode);
    add({.kind = Traced::kSendPosted,
         .code = static_cast<uint8_t>(wr.opcode),
         .srq = qp_.type() == IBV_QPT_XRC_SEND ? wr.qp_type.xrc.remote_srqn & kQpnMask : 0,
         .index = count,
         .length = static_cast<uint32_t>(queue::total_length(wr)),
         .peer_qpn = qp_.type() == IBV_QPT_UD ? wr.wr.ud.remote_qpn & kQpnMask
                                              : qp_.attributes().dest_qp_num,
         .message = takes_receive ? ++messages_sent_ : 0,
         .wr_id = wr.wr_id});
  }
  void waits(uint32_t count, const Outcome& outcome) override {
    add({.kind = Traced::kSendRetried,
         .code = outcome.kind == Outcome::Kind::kNotReady,
         .index = count});
  }
  void dropped(uint32_t count, const Fault& /*fault*/) override {
    add({.kind = Traced::kSendDropped, .index = count});
  }
  void finished(uint32_t count, const Outcome& outcome) override {
    add({.kind = Traced::kSendFinished,
         .status = outcome.done() ? int32_t{IBV_WC_SUCCESS} : outcome.status,
         .index = count});
  }

  void polled(const queue::Completion& completion, ibv_wc& /*wc*/) override {
    const queue::Cqe& cqe = completion.cqe;
    if (!completion.is_receive()) {
      return add({.kind = Traced::kSendPolled,
                  .status = cqe.status,
                  .cq = qp_.send_cq().number(),
                  .index = completion.send_count,
                  .wr_id = completion.wr_id});
    }
    add_with_receive_queue({.kind = Traced::kReceivePolled,
                            .code = cqe.opcode,
                            .status = cqe.status,
                            .cq = qp_.recv_cq().number(),
                            .index = cqe.wqe,
                            .length = cqe.byte_len,
                            .peer_qpn = cqe.src_qp,
                            .message = cqe.status == IBV_WC_WR_FLUSH_ERR ? 0 : ++messages_received_,
                            .wr_id = completion.wr_id});
  }

  void rejected(const ibv_send_wr& wr, const Fault& /*fault*/) override {
    add({.kind = Traced::kPacketRejected, .code = static_cast<uint8_t>(wr.opcode)});
  }

  void modified(ibv_qp_state /*from*/, const ibv_qp_attr& attr) override { enter(attr.qp_state); }
  void flushing() override { enter(IBV_QPS_ERR); }
  void emptied(bool destroyed) override {
    messages_sent_ = messages_received_ = 0;
    add_with_receive_queue({.kind = destroyed ? Traced::kQpDestroyed : Traced::kQpReset});
  }

 private:
  void enter(ibv_qp_state state) {
    // Relaxed: the state only keeps one change from being recorded twice.
    if (state_.exchange(state, std::memory_order_relaxed) != state)
      add({.kind = Traced::kQpState, .code = static_cast<uint8_t>(state)});
  }

  void add(TraceRecord record) {
    record.qp_type = static_cast<uint8_t>(qp_.type());
    record.qpn = qp_.number();
    collector_.record(record);
  }
  void add_with_receive_queue(TraceRecord record) {
    qp_.rq.with_queue([&](const queue::ReceiveQueue& queue) { name_queue(record, queue); });
    add(record);
  }

  CollectorClient& collector_;
  verbs::Qp& qp_;
  uint32_t messages_sent_ = 0;
  uint32_t messages_received_ = 0;
  std::atomic<ibv_qp_state> state_ = IBV_QPS_RESET;
};

class CqTracer final : public verbs::CqObserver {
 public:
  CqTracer(CollectorClient& collector, uint32_t cq) : collector_(collector), cq_(cq) {}

  void armed() override { collector_.record({.kind = Traced::kCqArmed, .cq = cq_}); }

 private:
  CollectorClient& collector_;
  const uint32_t cq_;
};

class Tracer final : public verbs::Observer {
 public:
  explicit Tracer(CollectorClient& collector) : collector_(collector) {}

  std::unique_ptr<verbs::QpObserver> observe(verbs::Qp& qp) override {
    return std::make_unique<QpTracer>(collector_, qp);
  }
  std::unique_ptr<verbs::CqObserver> observe(verbs::Cq& cq) override {
    return std::make_unique<CqTracer>(collector_, cq.number());
  }

  void posting_to(const queue::ReceiveQueue& queue, const ibv_recv_wr& wr) override {
    TraceRecord record{
        .kind = Traced::kReceivePosted, .index = queue.next_wqe(), .wr_id = wr.wr_id};
    for (const ibv_sge& sge : std::span(wr.sg_list, wr.num_sge)) record.length += sge.length;
    name_queue(record, queue);
    collector_.record(record);
  }

  void raised(const ibv_async_event& event) override {
    TraceRecord record{.kind = Traced::kAsyncEvent, .code = static_cast<uint8_t>(event.event_type)};
    const verbs::EventElement element = verbs::element_of(event.event_type);
    if (element == verbs::EventElement::kCq) record.cq = event.element.cq->handle;
    if (element == verbs::EventElement::kSrq) record.srq = event.element.srq->handle;
    if (element == verbs::EventElement::kQp) record.qpn = event.element.qp->qp_num;
    collector_.record(record);
  }

  // A change is rare and needs words, so it goes as a message and not as a record.
  void link_changed(const verbs::LinkChange& change) override {
    const std::string impairment = change.impairment.any() ? change.impairment.text() : "clear";
    collector_.send({os::format("{}{}: {}, {}", change.device.info.name,
                                change.peer ? " to " + change.peer->text() : "",
                                change.down ? "down" : "up", impairment)});
  }

  // The tracer is the last observer, so the fate is final.
  void decide(verbs::Fate& fate) override {
    if (fate.copies == 1 && fate.delay == os::Duration()) return;
    collector_.record({.kind = Traced::kPacketFault,
                       .code = static_cast<uint8_t>(fate.copies),
                       .length = static_cast<uint32_t>(fate.delay / std::chrono::microseconds(1))});
  }

 private:
  CollectorClient& collector_;
};

}  // namespace

std::unique_ptr<verbs::Observer> make_tracer(CollectorClient& collector) {
  return std::make_unique<Tracer>(collector);
}

void trace_cm_event(CollectorClient& collector, const rdma_cm_event& event, uint32_t qpn) {
  collector.record({.kind = Traced::kCmEvent,
                    .code = static_cast<uint8_t>(event.event),
                    .status = event.status,
                    .qpn = qpn,
                    .index = os::port_of(&event.id->route.addr.src_addr)});
}

}  // namespace hv::check
