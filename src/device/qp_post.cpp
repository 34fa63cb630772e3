// Posting, and what becomes of a send: its completion, its retries, or the QP's failure.
#include "device/flush.hpp"
#include "device/qp.hpp"
#include "device/responder.hpp"

namespace hv::device {

int Qp::check_send(const ibv_send_wr& wr, uint32_t ahead) const {
  if (const ibv_qp_state state = record_.load_state(); state < IBV_QPS_RTS) [[unlikely]]
    return refused(EINVAL, {Reason::kWrongState, "qp_state", state, IBV_QPS_RTS});
  if (sends_.room() <= ahead) [[unlikely]]
    return refused(ENOMEM, {Reason::kQueueFull, "sends", cap_.max_send_wr + 1, cap_.max_send_wr});
  if (const auto sges = static_cast<uint32_t>(wr.num_sge); sges > cap_.max_send_sge) [[unlikely]]
    return refused(ENOMEM, {Reason::kPastLimit, "num_sge", sges, cap_.max_send_sge});
  const auto opcode = std::bit_cast<uint32_t>(wr.opcode);
  if (opcode >= 64 || !(opcodes_of(type_) >> opcode & 1)) [[unlikely]]
    return refused(EINVAL, {Reason::kBadValue, "opcode", opcode, opcodes_of(type_)});
  if (queue::is_inline(wr) &&
      queue::total_length(wr) > (wr.opcode == IBV_WR_ATOMIC_WRITE ? 8 : cap_.max_inline_data))
      [[unlikely]] {
    return refused(ENOMEM, {Reason::kPastLimit, "inline bytes", queue::total_length(wr),
                            cap_.max_inline_data});
  }
  if (wr.opcode == newer::kWrFlush) [[unlikely]] {
    if (const Fault fault = Flush::of(wr).malformed()) return refused(EINVAL, fault);
  }
  if (type_ == IBV_QPT_UD && !wr.wr.ud.ah) [[unlikely]]
    return refused(EINVAL, {Reason::kBadValue, "ah"});
  return 0;
}

[[gnu::flatten]] int Qp::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const std::lock_guard held(send_lock());
  if (sends_.waiting()) [[unlikely]]
    run_waiting(false);
  int error = 0;
  for (; wr; wr = wr->next) {
    if ((error = check_send(*wr, 0))) [[unlikely]] {
      *bad_wr = wr;
      break;
    }
    submit(*wr);
  }
  push();
  return error;
}

int Qp::post_all(const ibv_send_wr* list) {
  const std::lock_guard held(send_lock());
  if (sends_.waiting()) run_waiting(false);
  uint32_t ahead = 0;
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) {
    if (const int error = check_send(*wr, ahead++)) return error;
  }
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) submit(*wr);
  push();
  return 0;
}

void Qp::submit(const ibv_send_wr& wr) {
  sends_.post(wr, [&](const ibv_send_wr& request, uint32_t count) {
    return run(request, count, send_cq_->armed());
  });
}

void Qp::ring_doorbell(bool asleep) {
  run_waiting(asleep);
  push();
}

void Qp::finish_oldest(const Outcome& outcome) {
  bool first = true;
  sends_.ring([&](const ibv_send_wr& wr, uint32_t count) {
    return std::exchange(first, false) && conclude(wr, count, outcome);
  });
  if (!outcome.done()) run_waiting(false);
  note_drained();
}

void Qp::note_drained() {
  if (!drain_wanted_ || path_->has_begun()) return;
  drain_wanted_ = false;
  raise(IBV_EVENT_SQ_DRAINED);
}

[[gnu::noinline]] void Qp::run_waiting(bool asleep) {
  sends_.ring([&](const ibv_send_wr& request, uint32_t count) {
    if (!run(request, count, asleep || send_cq_->armed())) return false;
    stall_ = {};
    return true;
  });
  if (sends_.waiting() && record_.load_state() != IBV_QPS_SQD) return;
  stall_ = {};
  device().waiters.remove(seat_);
}

bool Qp::run(const ibv_send_wr& wr, uint32_t count, bool asleep) {
  if (const ibv_qp_state state = record_.load_state(); state != IBV_QPS_RTS) [[unlikely]] {
    if (state == IBV_QPS_SQD) return false;
    complete_send(wr, count, IBV_WC_WR_FLUSH_ERR, Reason::kNone);
    return true;
  }
  return conclude(wr, count, path_->execute(wr, asleep));
}

bool Qp::conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome) {
  if (!outcome.done()) [[unlikely]]
    return wait_or_fail(wr, count, outcome);
  if (signal_all_ || (wr.send_flags & IBV_SEND_SIGNALED)) {
    complete_send(wr, count, IBV_WC_SUCCESS, Reason::kNone);
  }
  return true;
}

[[gnu::noinline]] bool Qp::wait_or_fail(const ibv_send_wr& wr, uint32_t count,
                                        const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kPending) return false;
  if (outcome.kind != Outcome::Kind::kFailed) {
    const os::Instant now = os::Clock::now();
    const bool fresh = outcome.kind != stall_.kind;
    if (fresh) stall_ = {outcome.kind, deadline_for(outcome, attr_, now)};
    if (now < stall_.deadline) {
      device().waiters.add(seat_, now, stall_.deadline, fresh);
      return false;
    }
  }
  stall_ = {};
  failed(qpn_, wr.wr_id, outcome.status, outcome.fault);
  if (type_ == IBV_QPT_RC) {
    record_.fail(std::nullopt);
    device().later({Notice::Kind::kQp, qpn_});  // The receives are behind another lock.
  } else {
    uint32_t expected = IBV_QPS_RTS;
    record_.state.compare_exchange_strong(expected, IBV_QPS_SQE);
  }
  complete_send(wr, count, outcome.status, outcome.fault.reason);
  return true;
}

void Qp::complete_send(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason) {
  send_cq_->complete(
      {.wr_id = wr.wr_id,
       .send_count = count,
       .report = {.byte_len = static_cast<uint32_t>(queue::total_length(wr)),
                  .qp_index = index_of(qpn_),
                  .status = status,
                  .opcode = completion_opcode(wr.opcode),
                  .flags = static_cast<uint8_t>(has_immediate(wr.opcode) ? IBV_WC_WITH_IMM : 0),
                  .reason = reason}});
}

[[gnu::flatten]] int Qp::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock held(recv_cq_->lock);
  if (srq_ || record_.load_state() == IBV_QPS_RESET) [[unlikely]] {
    *bad_wr = wr;
    return refused(EINVAL,
                   srq_ ? Fault{Reason::kBadValue, "a QP that has an SRQ"}
                        : Fault{Reason::kWrongState, "qp_state", IBV_QPS_RESET, IBV_QPS_INIT});
  }
  const int error = post_receives(*receives_, wr, bad_wr);
  if (flushing_) [[unlikely]]
    flush_receives();
  const bool wanted = receives_->take_wanted();
  held.unlock();
  if (wanted) [[unlikely]]
    device().link().wake_requesters();
  device().waiters.try_one();
  return error;
}

}  // namespace hv::device
