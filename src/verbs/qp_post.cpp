// Posting, and what becomes of a send: its completion, its retries, or the QP's failure.
#include "transport/rules/flush.hpp"
#include "transport/rules/responder_rules.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

// A sender that looks for a receive without pause keeps taking the line from whoever posts it.
constexpr os::Duration kBreather = std::chrono::microseconds(5);

[[gnu::noinline]] Fault malformed(const ibv_send_wr& wr) {
  if (wr.opcode == IBV_WR_BIND_MW && !wr.bind_mw.mw) return {Reason::kBadValue, "a null mw"};
  return wr.opcode == newer::kWrFlush ? transport::Flush::of(wr).malformed() : Fault{};
}

}  // namespace

[[gnu::cold, gnu::noinline]] int Qp::refuse_send(const ibv_send_wr& wr, int error,
                                                 const Fault& fault) const {
  observers.tell(&QpObserver::send_refused, wr, error, fault);
  return error;
}

int Qp::check_send(const ibv_send_wr& wr, uint32_t ahead) const {
  if (const ibv_qp_state state = record_.load_state(); state < IBV_QPS_RTS) [[unlikely]]
    return refuse_send(wr, EINVAL, {Reason::kWrongState, "qp_state", state, IBV_QPS_RTS});
  if (sends_.room() <= ahead) [[unlikely]]
    return refuse_send(wr, ENOMEM,
                       {Reason::kQueueFull, "sends", cap_.max_send_wr + 1, cap_.max_send_wr});
  if (const auto sges = static_cast<uint32_t>(wr.num_sge); sges > cap_.max_send_sge) [[unlikely]]
    return refuse_send(wr, ENOMEM, {Reason::kPastLimit, "num_sge", sges, cap_.max_send_sge});
  const auto opcode = std::bit_cast<uint32_t>(wr.opcode);
  if (opcode >= 64 || !(opcodes_ >> opcode & 1)) [[unlikely]]
    return refuse_send(wr, EINVAL, {Reason::kBadValue, "opcode", opcode, opcodes_});
  if (queue::is_inline(wr) &&
      queue::total_length(wr) > (wr.opcode == IBV_WR_ATOMIC_WRITE ? 8 : cap_.max_inline_data))
      [[unlikely]] {
    return refuse_send(
        wr, ENOMEM,
        {Reason::kPastLimit, "inline bytes", queue::total_length(wr), cap_.max_inline_data});
  }
  if (wr.opcode >= IBV_WR_BIND_MW) [[unlikely]] {
    if (const Fault fault = malformed(wr)) return refuse_send(wr, EINVAL, fault);
  }
  if (type_ == IBV_QPT_UD && !wr.wr.ud.ah) [[unlikely]]
    return refuse_send(wr, EINVAL, {Reason::kBadValue, "a null ah"});
  return 0;
}

[[gnu::noinline]] int Qp::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  send_lock().lock();
  return post_and_unlock(wr, bad_wr);
}

[[gnu::hot, gnu::noinline]] int Qp::post_and_unlock(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const std::lock_guard held(send_lock(), std::adopt_lock);
  if (direct && wr) [[likely]]
    wr = direct->post(wr);
  const int error = wr || sends_.waiting() ? post_generally(wr, bad_wr) : 0;
  prepare_receive();
  return error;
}

[[gnu::flatten, gnu::noinline]] int Qp::post_generally(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const os::InLibrary in_library;
  if (observers) [[unlikely]] {
    const ibv_send_wr* left = wr;
    const int error = post_observed(left);
    if (error != 0) *bad_wr = const_cast<ibv_send_wr*>(left);
    return error;
  }
  if (sends_.waiting()) [[unlikely]]
    run_waiting(false);
  int error = 0;
  while (wr) {
    if ((error = check_send(*wr, 0))) [[unlikely]] {
      *bad_wr = wr;
      break;
    }
    submit(*wr);
    wr = wr->next;
    if (direct && wr) wr = direct->post(wr);
  }
  push();
  return error;
}

int Qp::post_all(ibv_send_wr* list) {
  std::unique_lock held(send_lock());
  uint32_t ahead = 0;
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) {
    if (const int error = check_send(*wr, ahead++)) return error;
  }
  held.release();
  return post_and_unlock(list, &list);
}

// Observers hear of the whole list before anything that was waiting runs.
[[gnu::noinline]] int Qp::post_observed(const ibv_send_wr*& wr) {
  Call::current->posts = true;
  int error = 0;
  for (; wr && !(error = check_send(*wr, 0)); wr = wr->next, ++Call::current->accepted) {
    observers.tell(&QpObserver::posting, *wr, sends_.posted() + 1);
    submit(*wr);
    if (ibv_send_wr* stored = sends_.waiting(sends_.posted() - sends_.finished() - 1)) {
      observers.tell(&QpObserver::queued, *stored);
    }
  }
  if (sends_.waiting()) ring_doorbell(false);
  return error;
}

[[gnu::noinline]] Outcome Qp::admit(uint32_t count) {
  for (const auto& observer : observers) {
    if (const Outcome outcome = observer->admit(count); !outcome.done()) return outcome;
  }
  return {};
}

bool Qp::admitted(uint32_t n) {
  if (admit(sends_.finished() + n + 1).done()) return true;
  wait_until(os::Clock::now(), os::kNever, true);
  return false;
}

void Qp::submit(const ibv_send_wr& wr) {
  if (signals(wr)) record_.sends.signaled = sends_.posted() + 1;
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
  const ibv_send_wr* next = sends_.waiting(0);
  if (!outcome.done() || (next && is_local(next->opcode))) run_waiting(false);
  note_drained();
}

void Qp::note_drained() {
  if (!drain_wanted_ || state() != IBV_QPS_SQD || path_->has_begun()) return;
  drain_wanted_ = false;
  raise(IBV_EVENT_SQ_DRAINED);
}

[[gnu::noinline]] void Qp::run_waiting(bool asleep) {
  if (stall_.kind == Outcome::Kind::kNotReady && !asleep && !send_cq_->armed() &&
      record_.load_state() == IBV_QPS_RTS && os::Clock::now() < stall_.last_try + kBreather) {
    return;
  }
  sends_.ring([&](const ibv_send_wr& request, uint32_t count) {
    if (!run(request, count, asleep || send_cq_->armed())) return false;
    stall_ = {};
    return true;
  });
  if (sends_.waiting() && (state() != IBV_QPS_SQD || path_->has_begun_waiting())) return;
  stop_waiting();
  note_drained();
}

bool Qp::retry(bool polling) {
  // While the program polls, asking peers to wake us would only cost them system calls.
  const bool attended = std::exchange(polled_, polling) || polling;
  ring_doorbell(!attended);
  return attended;
}

void Qp::wait_until(os::Instant now, os::Instant deadline, bool fresh) {
  send_cq_->waiting.add(in_send_cq_);
  if (recv_cq_ != send_cq_) recv_cq_->waiting.add(in_recv_cq_);
  driver().waiters.add(in_device_, now, deadline, fresh);
}

void Qp::stop_waiting() {
  stall_ = {};
  send_cq_->waiting.remove(in_send_cq_);
  recv_cq_->waiting.remove(in_recv_cq_);
  driver().waiters.remove(in_device_);
}

bool Qp::run(const ibv_send_wr& wr, uint32_t count, bool asleep) {
  if (const ibv_qp_state state = record_.load_state(); state != IBV_QPS_RTS) [[unlikely]] {
    if (state == IBV_QPS_SQD)
      return path_->has_begun_waiting() && conclude(wr, count, path_->execute(wr, asleep));
    if (path_) path_->abandon();
    observers.tell(&QpObserver::finished, count, Outcome::failed(IBV_WC_WR_FLUSH_ERR, {}));
    complete_send(wr, count, IBV_WC_WR_FLUSH_ERR, Reason::kNone);
    return true;
  }
  if (observers) [[unlikely]] {
    if (const Outcome outcome = admit(count); !outcome.done())
      return wait_or_fail(wr, count, outcome);
  }
  return conclude(wr, count, path_->execute(wr, asleep));
}

bool Qp::conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kCompleted) return true;
  if (!outcome.done()) [[unlikely]]
    return wait_or_fail(wr, count, outcome);
  succeed(wr, count);
  return true;
}

void Qp::succeed(const ibv_send_wr& wr, uint32_t count) {
  statistics().sent_bytes.add(queue::total_length(wr));
  if (observers) [[unlikely]]
    observers.tell(&QpObserver::finished, uint32_t{count}, Outcome{});
  if (signals(wr)) complete_send(wr, count, IBV_WC_SUCCESS, Reason::kNone);
}

void Qp::note_retry(const Outcome& outcome) {
  (outcome.kind == Outcome::Kind::kNotReady ? statistics().rnr_retries : statistics().retries)
      .add();
  observers.tell(&QpObserver::waits, sends_.finished() + 1, outcome);
}

[[gnu::noinline]] void Qp::note_drop(const Fault& fault) {
  statistics().dropped_sends.add();
  observers.tell(&QpObserver::dropped, sends_.finished() + 1, fault);
}

[[gnu::noinline]] bool Qp::wait_or_fail(const ibv_send_wr& wr, uint32_t count,
                                        const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kPending) return false;
  if (outcome.kind != Outcome::Kind::kFailed) {
    const os::Instant now = os::Clock::now();
    const bool fresh = outcome.kind != stall_.kind;
    if (fresh) stall_.kind = outcome.kind, stall_.next_retry = {};
    const os::Instant deadline = stall_.timer.note(outcome, attr_, now);
    // Only a try that began after the deadline fails it: we may have been held up since this one.
    const os::Instant began = fresh ? now : stall_.last_try;
    stall_.last_try = now;
    if (began < deadline) {
      // Polls try it far more often than an adapter would, so only its time-outs count.
      if (outcome.kind != Outcome::Kind::kBusy && now >= stall_.next_retry) {
        stall_.next_retry = now + transport::retry_delay(outcome, attr_);
        note_retry(outcome);
      }
      wait_until(now, deadline == os::kNever ? deadline : std::min(deadline, stall_.next_retry),
                 fresh);
      return false;
    }
  }
  stall_ = {};
  path_->abandon();
  statistics().send_errors.add();
  observers.tell(&QpObserver::finished, count, outcome);
  if (is_reliable(type_)) {
    fail_soon();  // The receives are behind another lock.
  } else {
    shm::StateWord expected = record_.load_word().in(IBV_QPS_RTS);
    record_.change_state(expected, IBV_QPS_SQE);  // A QP that has just failed stays so.
  }
  complete_send(wr, count, outcome.status, outcome.fault.reason);
  return true;
}

void Qp::complete_send(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason) {
  queue::Completion completion =
      send_completion(wr.wr_id, wr.opcode, count, static_cast<uint32_t>(queue::total_length(wr)));
  completion.cqe.status = status;
  completion.cqe.reason = reason;
  const SendCqLock held(*this);
  send_cq_->complete(completion);
}

[[gnu::flatten, gnu::hot]] int Qp::post_recv(ibv_qp* handle, ibv_recv_wr* wr,
                                             ibv_recv_wr** bad_wr) {
  Qp& qp = of(handle);
  if (wr && !wr->next && wr->num_sge == 1 && qp.own_receive_lock_.enter_biased()) [[likely]] {
    queue::ReceiveQueue& queue = *qp.receives_;
    if (qp.posts_plainly_ && !queue.is_full() && !queue.header().wanted) [[likely]] {
      queue.post(wr->wr_id, {wr->sg_list, 1});
      qp.own_receive_lock_.leave_biased();
      return 0;
    }
    qp.own_receive_lock_.leave_biased();
  }
  return qp.post_receives_generally(wr, bad_wr);
}

[[gnu::flatten, gnu::noinline]] int Qp::post_receives_generally(ibv_recv_wr* wr,
                                                                ibv_recv_wr** bad_wr) {
  std::unique_lock held(own_receive_lock_);
  if (srq_ || record_.load_state() == IBV_QPS_RESET) [[unlikely]] {
    *bad_wr = wr;
    return refused(EINVAL,
                   srq_ ? Fault{Reason::kBadValue, "a QP that has an SRQ"}
                        : Fault{Reason::kWrongState, "qp_state", IBV_QPS_RESET, IBV_QPS_INIT});
  }
  const int error = post_receives(driver(), *receives_, wr, bad_wr);
  const bool flushing = flushing_;
  const bool wanted = receives_->take_wanted();
  held.unlock();
  if (flushing) [[unlikely]] {
    const std::lock_guard completions(recv_cq_->lock);
    flush_receives();
  }
  if (wanted) [[unlikely]]
    driver().announce_receives();
  return error;
}

}  // namespace hv::verbs
