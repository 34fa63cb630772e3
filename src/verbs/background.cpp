#include "verbs/background.hpp"

#include "verbs/qp.hpp"

namespace hv::verbs {

Background::Background(Driver& driver, os::EventLoop& loop)
    : driver_(driver), timer_(loop, [this] { run_deferred(); }) {}

[[gnu::noinline]] void Background::defer(WakeUp wake_up, os::Duration delay) {
  const std::lock_guard lock(lock_);
  if (deferred_.count < deferred_.wake_ups.size()) {
    deferred_.wake_ups[deferred_.count++] = wake_up;
  } else {
    deferred_.wake_ups.back() = {WakeUp::Kind::kEverything};
  }
  const os::Instant due = os::Clock::now() + delay;
  if (due < deferred_.due) timer_.set(deferred_.due = due);
}

void Background::run_deferred() {
  std::unique_lock lock(lock_);
  const DeferredWakeUps deferred = std::exchange(deferred_, {});
  lock.unlock();
  for (const WakeUp& wake_up : std::span(deferred.wake_ups).first(deferred.count)) attend(wake_up);
}

[[gnu::noinline]] void Background::announce_receives() {
  const os::Duration left = os::Instant(next_waking_) - os::Clock::now();
  left > os::Duration() ? defer({WakeUp::Kind::kPosted}, left) : wake_senders();
}

// Waking many senders for each receive would leave the program no time to post more, so the pause
// before the next waking grows with their number.
void Background::wake_senders() {
  constexpr os::Duration kPausePerSender = std::chrono::microseconds(50);
  constexpr unsigned kMostCounted = 20;
  const unsigned woken = std::min(driver_.peers().wake_requesters(), kMostCounted);
  if (woken > 1) next_waking_ = os::Clock::now() + (woken - 1) * kPausePerSender;
}

void Background::attend(WakeUp wake_up) {
  assert(os::is_held(driver_.control));
  const ObjectTables& objects = driver_.objects;
  switch (wake_up.kind) {
    case WakeUp::Kind::kEverything:
      for (const auto& [handle, cq] : objects.cqs) attend_cq(*cq);
      for (const auto& [number, channel] : objects.channels) channel->attend();
      for (const auto& [handle, srq] : objects.srqs) srq->attend();
      for (const auto& [qpn, qp] : objects.qps) qp->attend();
      driver_.peers().wake_requesters();
      driver_.waiters.retry_all();
      break;
    case WakeUp::Kind::kCq:
      if (Cq* cq = ObjectTables::find(objects.cqs, wake_up.name)) attend_cq(*cq);
      break;
    case WakeUp::Kind::kQp:
      if (Qp* qp = ObjectTables::find(objects.qps, wake_up.name)) qp->attend();
      break;
    case WakeUp::Kind::kSrq:
      if (Srq* srq = ObjectTables::find(objects.srqs, wake_up.name)) srq->attend();
      break;
    case WakeUp::Kind::kPayloads:
      if (Cq* cq = ObjectTables::find(objects.cqs, wake_up.name)) attend_cq(*cq);
      driver_.peers().wake_requesters();
      break;
    case WakeUp::Kind::kChannel:
      if (Channel* channel = ObjectTables::find(objects.channels, wake_up.name)) channel->attend();
      break;
    case WakeUp::Kind::kPosted:
      wake_senders();
      break;
    case WakeUp::Kind::kRetry:
      driver_.waiters.retry_all();
      break;
    default:
      break;
  }
}

void Background::attend_cq(Cq& cq) {
  if (cq.attend()) return;
  for (const auto& [qpn, qp] : driver_.objects.qps) qp->lose(cq);
}

void Background::reopen_paths(uint32_t block) {
  for (const auto& [qpn, qp] : driver_.objects.qps) qp->reopen_path(block);
}

void Background::forget_peer(queue::Token token) {
  const ObjectTables& objects = driver_.objects;
  for (const auto& [handle, cq] : objects.cqs) cq->forget(token);
  for (const auto& [handle, srq] : objects.srqs) {
    srq->repost([&](queue::Token taker, uint32_t) { return taker == token; });
  }
  for (const auto& [qpn, qp] : objects.qps) qp->forget(token);
  driver_.stragglers.sweep();
  // The peer may have died between a change to our segment and the wake-up for that change.
  attend({WakeUp::Kind::kEverything});
}

}  // namespace hv::verbs
