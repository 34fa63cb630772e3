// Posting, and what becomes of a send: its completion, its retries, or the QP's failure.
#include "device/flush.hpp"
#include "device/qp.hpp"
#include "device/responder.hpp"

namespace hv::device {
namespace {

// A sender that looks for a receive without pause keeps taking the line from whoever posts it.
constexpr os::Duration kBreather = std::chrono::microseconds(5);

[[gnu::noinline]] Fault malformed(const ibv_send_wr& wr) {
  if (wr.opcode == IBV_WR_BIND_MW && !wr.bind_mw.mw) return {Reason::kBadValue, "a null mw"};
  return wr.opcode == newer::kWrFlush ? Flush::of(wr).malformed() : Fault{};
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

[[gnu::flatten, gnu::hot]] int Qp::post_send(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const std::lock_guard held(send_lock());
  if (observers) [[unlikely]] {
    const ibv_send_wr* left = wr;
    const int error = post_observed(left);
    if (error != 0) *bad_wr = const_cast<ibv_send_wr*>(left);
    return error;
  }
  if (sends_.waiting()) [[unlikely]]
    run_waiting(false);
  int error = 0;
  for (; wr; wr = wr->next) {
    if (wr->next && is_plain(wr->opcode)) wr = post_quiet_run(wr);
    if ((error = check_send(*wr, 0))) [[unlikely]] {
      *bad_wr = wr;
      break;
    }
    submit(*wr);
  }
  push();
  if (receives_) receives_->fetch_upcoming();  // While the peer works on its reply.
  return error;
}

// Runs the like, unsignaled requests at the head of a list as one. Returns the rest, which is never
// empty.
[[gnu::flatten, gnu::noinline]] ibv_send_wr* Qp::post_quiet_run(ibv_send_wr* wr) {
  constexpr uint32_t kLongestRun = 32;
  if (sends_.waiting() || record_.load_state() != IBV_QPS_RTS) return wr;
  uint32_t like = 0;
  for (const ibv_send_wr* one = wr; like < kLongestRun && one->next && one->opcode == wr->opcode &&
                                    !signals(*one) && check_send(*one, like) == 0;
       one = one->next) {
    ++like;
  }
  if (like == 0) return wr;
  const Path::Run run = path_->execute_run(wr, like);
  sends_.count_done(run.done);
  if (run.failure.done()) [[likely]]
    return wr;
  sends_.post(*wr, [&](const ibv_send_wr& failed, uint32_t count) {
    return wait_or_fail(failed, count, run.failure);
  });
  return wr->next;
}

int Qp::post_all(const ibv_send_wr* list) {
  const std::lock_guard held(send_lock());
  uint32_t ahead = 0;
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) {
    if (const int error = check_send(*wr, ahead++)) return error;
  }
  if (observers) return post_observed(list);
  if (sends_.waiting()) run_waiting(false);
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) submit(*wr);
  push();
  return 0;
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
  device().waiters.add(seat_, os::Clock::now(), os::kNever, true);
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
  if (!drain_wanted_ || path_->has_begun()) return;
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
  if (sends_.waiting() && record_.load_state() != IBV_QPS_SQD) return;
  stall_ = {};
  device().waiters.remove(seat_);
}

bool Qp::run(const ibv_send_wr& wr, uint32_t count, bool asleep) {
  if (const ibv_qp_state state = record_.load_state(); state != IBV_QPS_RTS) [[unlikely]] {
    if (state == IBV_QPS_SQD) return false;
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
  if (!outcome.done()) [[unlikely]]
    return wait_or_fail(wr, count, outcome);
  statistics().sent_bytes.add(queue::total_length(wr));
  if (observers) [[unlikely]]
    observers.tell(&QpObserver::finished, uint32_t{count}, Outcome{});
  if (signals(wr)) complete_send(wr, count, IBV_WC_SUCCESS, Reason::kNone);
  return true;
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
    if (fresh) stall_ = {outcome.kind, deadline_for(outcome, attr_, now)};
    // Only a try that began after the deadline fails it: we may have been held up since this one.
    const os::Instant began = fresh ? now : stall_.last_try;
    stall_.last_try = now;
    if (began < stall_.deadline) {
      // Polls try it far more often than an adapter would, so only its time-outs count.
      if (outcome.kind != Outcome::Kind::kBusy && now >= stall_.next_retry) {
        stall_.next_retry = now + retry_delay(outcome, attr_);
        note_retry(outcome);
      }
      device().waiters.add(seat_, now, stall_.deadline, fresh);
      return false;
    }
  }
  stall_ = {};
  statistics().send_errors.add();
  observers.tell(&QpObserver::finished, count, outcome);
  if (is_reliable(type_)) {
    record_.fail(std::nullopt);
    device().later({Notice::Kind::kQp, qpn_});  // The receives are behind another lock.
  } else {
    // Pairs with QpRecord::load_state(). A QP that has just failed stays so.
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
       .cqe = {.byte_len = static_cast<uint32_t>(queue::total_length(wr)),
               .qp_index = index_of(qpn_),
               .status = status,
               .opcode = completion_opcode(wr.opcode),
               .flags = static_cast<uint8_t>(has_immediate(wr.opcode) ? IBV_WC_WITH_IMM : 0),
               .reason = reason}});
}

[[gnu::flatten, gnu::hot]] int Qp::post_recv(ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  std::unique_lock held(recv_cq_->lock);
  if (srq_ || record_.load_state() == IBV_QPS_RESET) [[unlikely]] {
    *bad_wr = wr;
    return refused(EINVAL,
                   srq_ ? Fault{Reason::kBadValue, "a QP that has an SRQ"}
                        : Fault{Reason::kWrongState, "qp_state", IBV_QPS_RESET, IBV_QPS_INIT});
  }
  const int error = post_receives(device(), *receives_, wr, bad_wr);
  if (flushing_) [[unlikely]]
    flush_receives();
  const bool wanted = receives_->take_wanted();
  held.unlock();
  if (wanted) [[unlikely]]
    device().announce_receives();
  device().waiters.try_one();
  return error;
}

}  // namespace hv::device
