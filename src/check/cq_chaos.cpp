#include "check/cq_chaos.hpp"

#include <thread>

namespace hv::check {

verbs::Qp& CqChaos::qp_of(const queue::Completion& completion) const {
  return *cq_.driver().objects.qp_entry(completion.cqe.qp_tag).qp;
}

// True for a send CQE that may stand for a write whose bytes have yet to go.
bool CqChaos::is_premature(const queue::Completion& completion) const {
  return !completion.is_receive() &&
         qp_of(completion).observers.find<QpChaos>().is_between_swapped_writes();
}

// The delay of a CQE's queue, with its end settled.
CqeDelay& CqChaos::delay_of(const queue::Completion& completion, os::Instant now) {
  const verbs::Qp& qp = qp_of(completion);
  auto& chaos = qp.observers.find<QpChaos>();
  CqeDelay& delay = completion.is_receive() ? chaos.receives : chaos.sends;
  if (qp.state() == IBV_QPS_ERR) {
    delay.ends = os::Instant();  // An adapter has written a QP's flushes once it is in error.
  } else if (delay.next_release(now) <= now && is_premature(completion)) {
    delay.ends = now + std::chrono::microseconds(100);
  }
  return delay;
}

// Moves a withheld CQE ahead of the other withheld ones, and lets the program see it.
void CqChaos::release(uint32_t place) {
  for (uint32_t i = 0; i < place && withheld_at(place).is_receive(); ++i)
    receive_passed_send_ |= !withheld_at(i).is_receive();
  cq_.promote(released_ + place, released_);
  cq_.wake(cq_.peek(released_++).cqe);
}

void CqChaos::release_all() {
  for (uint32_t place = 0; place < withheld();) {
    is_premature(withheld_at(place)) ? void(++place) : release(place);
  }
}

// Releases the CQEs whose delay is over, and returns the time until the next one's is.
os::Duration CqChaos::release_due() {
  constexpr uint32_t kLookAhead = 64;
  const os::Instant now = os::Clock::now();
  while (withheld() > 0) {
    // A queue's CQEs share a delay, so only the oldest of each queue can be the first.
    CqeDelay* first = nullptr;
    uint32_t place = 0;
    for (uint32_t i = 0; i < std::min(withheld(), kLookAhead); ++i) {
      CqeDelay& delay = delay_of(withheld_at(i), now);
      if (!first || *delay.ends < *first->ends) first = &delay, place = i;
    }
    const bool is_flush = *first->ends == os::Instant();
    if (const os::Instant due = std::max(*first->ends, empty_until_); due > now && !is_flush) {
      if (cq_.armed() && std::exchange(wakes_early_, false)) wake_early(withheld_at(place), now);
      return due - now;
    }
    first->ends.reset();
    release(place);
  }
  return {};
}

// Raises the event of a CQE that is still withheld. The time limit is for a program that does not
// poll on an event, and is long enough for a sleeper to wake on a busy machine.
void CqChaos::wake_early(const queue::Completion& completion, os::Instant now) {
  cq_.wake(completion.cqe);
  if (!cq_.armed()) empty_until_ = now + std::chrono::milliseconds(20);
}

void CqChaos::look_again(os::Duration delay) {
  cq_.driver().background.defer({verbs::WakeUp::Kind::kCq, cq_.number()}, delay);
}

// While the program may sleep, the background thread must release the withheld CQEs.
void CqChaos::absorbed(bool polling) {
  const os::Duration delay = release_due();
  if (!polling && cq_.armed() && withheld() > 0) look_again(delay);
}

void CqChaos::polled(int completions) {
  const bool woke_early = os::Clock::now() < std::exchange(empty_until_, {});
  if (woke_early && cq_.armed()) look_again(os::Duration());
  if (woke_early && completions == 0) return log(ChaosAct::kEmptyWakeUp);
  if (withheld() > 0) log(ChaosAct::kLateCompletion);
  if (completions > 0 && std::exchange(receive_passed_send_, false)) log(ChaosAct::kReceiveFirst);
}

// Lets CQEs slip in between the last poll and the arming, where they raise no event.
void CqChaos::arming() {
  std::unique_lock held(cq_.lock);
  const os::Instant now = os::Clock::now();
  const bool lingers =
      pace_.next_is_late() && !cq_.armed() && released_ == 0 && now >= empty_until_;
  wakes_early_ = pace_.dice.one_in(8);
  if (!lingers) return;
  for (const os::Instant end = now + std::chrono::microseconds(300);; held.lock()) {
    cq_.absorb();
    if (withheld() > 0 || os::Clock::now() >= end) break;
    held.unlock();
    cq_.poll(0, nullptr);  // Moves requests and packets along.
    std::this_thread::yield();
  }
  release_all();
  if (released_ > 0) log(ChaosAct::kBeforeArming);
}

}  // namespace hv::check
