#include "verbs/sq.hpp"

#include "transport/rules/flush.hpp"
#include "transport/rules/responder_rules.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

// The least pause between tries of a WR that found no receive. Without one, the requester keeps
// taking the receive queue's cache line from the thread that is trying to post a receive.
constexpr os::Duration kRnrPause = std::chrono::microseconds(5);

[[gnu::noinline]] Fault malformed(const ibv_send_wr& wr) {
  if (wr.opcode == IBV_WR_BIND_MW && !wr.bind_mw.mw) return {Reason::kBadValue, "a null mw"};
  return wr.opcode == newer::kWrFlush ? transport::Flush::of(wr).malformed() : Fault{};
}

}  // namespace

Sq::Sq(Qp& qp, bool signal_all, const queue::Allocator& allocator)
    : has_cq_lock(qp.driver().observers),
      signal_all_(signal_all),
      index_(index_of(qp.number())),
      qpn_(qp.number()),
      cap_(qp.cap()),
      opcodes_(opcodes_of(qp.type()) & ~(qp.driver().profile.atomics ? 0 : kAtomics)),
      cq_(qp.send_cq()),
      record_(qp.record()),
      qp_(qp),
      lock_(has_cq_lock ? cq_.lock : own_lock),
      queue_(cap_, qp.type() == IBV_QPT_UD, record_.sends, allocator) {}

[[gnu::cold, gnu::noinline]] int Sq::refuse_wr(const ibv_send_wr& wr, int error,
                                               const Fault& fault) const {
  qp_.observers.tell(&QpObserver::send_refused, wr, error, fault);
  return error;
}

int Sq::check(const ibv_send_wr& wr, uint32_t ahead) const {
  if (const ibv_qp_state state = record_.load_state(); state < IBV_QPS_RTS) [[unlikely]]
    return refuse_wr(wr, EINVAL, {Reason::kWrongState, "qp_state", state, IBV_QPS_RTS});
  if (queue_.room() <= ahead) [[unlikely]]
    return refuse_wr(wr, ENOMEM,
                     {Reason::kQueueFull, "sends", cap_.max_send_wr + 1, cap_.max_send_wr});
  if (const auto sges = static_cast<uint32_t>(wr.num_sge); sges > cap_.max_send_sge) [[unlikely]]
    return refuse_wr(wr, ENOMEM, {Reason::kPastLimit, "num_sge", sges, cap_.max_send_sge});
  const auto opcode = std::bit_cast<uint32_t>(wr.opcode);
  if (opcode >= 64 || !(opcodes_ >> opcode & 1)) [[unlikely]]
    return refuse_wr(wr, EINVAL, {Reason::kBadValue, "opcode", opcode, opcodes_});
  if (queue::is_inline(wr) &&
      queue::total_length(wr) > (wr.opcode == IBV_WR_ATOMIC_WRITE ? 8 : cap_.max_inline_data))
      [[unlikely]] {
    return refuse_wr(wr, ENOMEM,
                     {Reason::kPastLimit, "the length of the inline data", queue::total_length(wr),
                      cap_.max_inline_data});
  }
  if (wr.opcode >= IBV_WR_BIND_MW) [[unlikely]] {
    if (const Fault fault = malformed(wr)) return refuse_wr(wr, EINVAL, fault);
  }
  if (qp_.type() == IBV_QPT_UD && !wr.wr.ud.ah) [[unlikely]]
    return refuse_wr(wr, EINVAL, {Reason::kBadValue, "a null ah"});
  return 0;
}

[[gnu::noinline]] int Sq::post(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  lock_.lock();
  return post_and_unlock(wr, bad_wr);
}

[[gnu::hot, gnu::noinline]] int Sq::post_and_unlock(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const std::lock_guard held(lock_, std::adopt_lock);
  if (direct && wr) [[likely]]
    wr = direct->post(wr);
  const int error = wr || queue_.waiting() ? post_generally(wr, bad_wr) : 0;
  qp_.rq.prefetch();
  return error;
}

[[gnu::flatten, gnu::noinline]] int Sq::post_generally(ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  const os::InLibrary in_library;
  if (qp_.observers) [[unlikely]] {
    const ibv_send_wr* left = wr;
    const int error = post_observed(left);
    if (error != 0) *bad_wr = const_cast<ibv_send_wr*>(left);
    return error;
  }
  if (queue_.waiting()) [[unlikely]]
    run_waiting(false);
  int error = 0;
  while (wr) {
    if ((error = check(*wr, 0))) [[unlikely]] {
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

int Sq::post_all(ibv_send_wr* list) {
  std::unique_lock held(lock_);
  uint32_t ahead = 0;
  for (const ibv_send_wr* wr = list; wr; wr = wr->next) {
    if (const int error = check(*wr, ahead++)) return error;
  }
  held.release();
  return post_and_unlock(list, &list);
}

// Posts a list for a QP with observers, who hear of every WR in it before any waiting WR runs.
[[gnu::noinline]] int Sq::post_observed(const ibv_send_wr*& wr) {
  Call::current->posts = true;
  int error = 0;
  for (; wr && !(error = check(*wr, 0)); wr = wr->next, ++Call::current->accepted) {
    qp_.observers.tell(&QpObserver::posting, *wr, queue_.posted() + 1);
    submit(*wr);
    if (ibv_send_wr* stored = queue_.waiting(queue_.posted() - queue_.finished() - 1)) {
      qp_.observers.tell(&QpObserver::queued, *stored);
    }
  }
  if (queue_.waiting()) ring_doorbell(false);
  return error;
}

[[gnu::noinline]] Outcome Sq::admit(uint32_t count) {
  for (const auto& observer : qp_.observers) {
    if (const Outcome outcome = observer->admit(count); !outcome.done()) return outcome;
  }
  return {};
}

const ibv_send_wr* Sq::unfinished(uint32_t n) {
  const ibv_send_wr* wr = queue_.waiting(n);
  // A bind or a local invalidation runs when it is the oldest WR, and holds up the WRs behind it.
  if (!wr || is_local(wr->opcode)) return nullptr;
  if (!qp_.observers || admit(queue_.finished() + n + 1).done()) return wr;
  wait_until(os::Clock::now(), os::kNever, true);
  return nullptr;
}

void Sq::submit(const ibv_send_wr& wr) {
  if (signals(wr)) record_.sends.signaled = queue_.posted() + 1;
  queue_.post(wr, [&](const ibv_send_wr& request, uint32_t count) {
    return run(request, count, cq_.armed());
  });
}

void Sq::ring_doorbell(bool asleep) {
  assert(lock_.is_locked());
  run_waiting(asleep);
  push();
}

void Sq::finish_oldest(const Outcome& outcome) {
  assert(lock_.is_locked() && queue_.waiting());
  bool first = true;
  queue_.ring([&](const ibv_send_wr& wr, uint32_t count) {
    return std::exchange(first, false) && conclude(wr, count, outcome);
  });
  const ibv_send_wr* next = queue_.waiting(0);
  if (!outcome.done() || (next && is_local(next->opcode))) run_waiting(false);
  raise_event_if_drained();
}

void Sq::raise_event_if_drained() {
  if (!drain_event_wanted_ || record_.load_state() != IBV_QPS_SQD || path_->has_begun()) return;
  drain_event_wanted_ = false;
  qp_.raise(IBV_EVENT_SQ_DRAINED);
}

[[gnu::noinline]] void Sq::run_waiting(bool asleep) {
  if (stall_.kind == Outcome::Kind::kNotReady && !asleep && !cq_.armed() &&
      record_.load_state() == IBV_QPS_RTS && os::Clock::now() < stall_.last_try + kRnrPause) {
    return;
  }
  queue_.ring([&](const ibv_send_wr& request, uint32_t count) {
    if (!run(request, count, asleep || cq_.armed())) return false;
    stall_ = {};
    return true;
  });
  if (queue_.waiting() && (record_.load_state() != IBV_QPS_SQD || path_->has_begun_waiting()))
    return;
  stop_waiting();
  raise_event_if_drained();
}

bool Sq::retry(bool polling) {
  // While the program polls, asking peers to wake us would only cost them system calls.
  const bool attended = std::exchange(polled_, polling) || polling;
  ring_doorbell(!attended);
  return attended;
}

void Sq::wait_until(os::Instant now, os::Instant deadline, bool fresh) {
  cq_.waiting.add(in_send_cq_);
  if (&qp_.recv_cq() != &cq_) qp_.recv_cq().waiting.add(in_recv_cq_);
  qp_.driver().waiters.add(in_driver_, now, deadline, fresh);
}

void Sq::stop_waiting() {
  stall_ = {};
  cq_.waiting.remove(in_send_cq_);
  qp_.recv_cq().waiting.remove(in_recv_cq_);
  qp_.driver().waiters.remove(in_driver_);
}

// Tries the oldest unfinished WR. False if it has to wait.
bool Sq::run(const ibv_send_wr& wr, uint32_t count, bool asleep) {
  if (const ibv_qp_state state = record_.load_state(); state != IBV_QPS_RTS) [[unlikely]] {
    if (state == IBV_QPS_SQD)
      return path_->has_begun_waiting() && conclude(wr, count, path_->execute(wr, asleep));
    if (path_) path_->abandon();
    qp_.observers.tell(&QpObserver::finished, count, Outcome::failed(IBV_WC_WR_FLUSH_ERR, {}));
    complete(wr, count, IBV_WC_WR_FLUSH_ERR, Reason::kNone);
    return true;
  }
  if (qp_.observers) [[unlikely]] {
    if (const Outcome outcome = admit(count); !outcome.done())
      return wait_or_fail(wr, count, outcome);
  }
  return conclude(wr, count, path_->execute(wr, asleep));
}

bool Sq::conclude(const ibv_send_wr& wr, uint32_t count, const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kCompleted) return true;
  if (!outcome.done()) [[unlikely]]
    return wait_or_fail(wr, count, outcome);
  succeed(wr, count);
  return true;
}

void Sq::succeed(const ibv_send_wr& wr, uint32_t count) {
  record_.statistics.count_sent(wr.opcode, queue::total_length(wr));
  if (qp_.observers) [[unlikely]]
    qp_.observers.tell(&QpObserver::finished, uint32_t{count}, Outcome{});
  if (signals(wr)) complete(wr, count, IBV_WC_SUCCESS, Reason::kNone);
}

void Sq::note_retry(const Outcome& outcome) {
  (outcome.kind == Outcome::Kind::kNotReady ? record_.statistics.rnr_retries
                                            : record_.statistics.retries)
      .add();
  qp_.observers.tell(&QpObserver::waits, queue_.finished() + 1, outcome);
}

[[gnu::noinline]] void Sq::note_drop(const Fault& fault) {
  record_.statistics.dropped_sends.add();
  qp_.observers.tell(&QpObserver::dropped, queue_.finished() + 1, fault);
}

// For a try that did not succeed. True if the WR has failed, and false if it goes on waiting.
[[gnu::noinline]] bool Sq::wait_or_fail(const ibv_send_wr& wr, uint32_t count,
                                        const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kPending) return false;
  if (outcome.kind != Outcome::Kind::kFailed) {
    const os::Instant now = os::Clock::now();
    const bool fresh = outcome.kind != stall_.kind;
    if (fresh) stall_.kind = outcome.kind, stall_.next_retry = {};
    const os::Instant deadline = stall_.timer.note(outcome, qp_.attributes(), now);
    // Only a try that began after the deadline fails the WR, since this thread may have been
    // preempted between the try and this reading of the clock.
    const os::Instant began = fresh ? now : stall_.last_try;
    stall_.last_try = now;
    if (began < deadline) {
      // Polls retry far more often than an adapter would, so count one retry for each time-out.
      if (outcome.kind != Outcome::Kind::kBusy && now >= stall_.next_retry) {
        stall_.next_retry = now + transport::retry_delay(outcome, qp_.attributes());
        note_retry(outcome);
      }
      wait_until(now, deadline == os::kNever ? deadline : std::min(deadline, stall_.next_retry),
                 fresh);
      return false;
    }
  }
  stall_ = {};
  path_->abandon();
  record_.statistics.send_errors.add();
  qp_.observers.tell(&QpObserver::finished, count, outcome);
  if (is_reliable(qp_.type())) {
    qp_.fail_soon();  // Flushing the receives takes other locks, so the background thread does.
  } else {
    shm::StateWord expected = record_.load_word().in(IBV_QPS_RTS);
    record_.change_state(expected, IBV_QPS_SQE);  // A QP that has just failed stays so.
  }
  complete(wr, count, outcome.status, outcome.fault.reason);
  return true;
}

void Sq::complete(const ibv_send_wr& wr, uint32_t count, uint8_t status, Reason reason) {
  queue::Completion completion =
      completion_of(wr.wr_id, wr.opcode, count, static_cast<uint32_t>(queue::total_length(wr)));
  completion.cqe.status = status;
  completion.cqe.reason = reason;
  const CqLock held(*this);
  cq_.complete(completion);
}

std::unique_ptr<Path> Sq::replace_path(std::unique_ptr<Path> path) {
  assert(lock_.is_locked());
  if (path_) path_->abandon();
  direct = nullptr;
  stop_waiting();
  return std::exchange(path_, std::move(path));
}

void Sq::clear() {
  assert(lock_.is_locked());
  if (path_) path_->abandon();
  queue_.clear();
}

}  // namespace hv::verbs
