#include "device/waiters.hpp"

#include "device/qp.hpp"

namespace hv::device {
namespace {

constexpr os::Duration kShortest = std::chrono::milliseconds(1);
constexpr os::Duration kLongest = std::chrono::milliseconds(256);

}  // namespace

void Waiters::schedule(os::Instant due) {
  if (due >= due_) return;
  due_ = due;
  timer_.set(due);
}

void Waiters::add(Seat& seat, os::Instant now, os::Instant deadline, bool fresh) {
  const std::lock_guard lock(lock_);
  waiting_.splice(waiting_.end(), seat.parked_);
  count_ = waiting_.size();
  if (fresh) interval_ = kShortest;
  schedule(std::min(deadline, now + interval_));
}

void Waiters::remove(Seat& seat) {
  if (!seat.parked_.empty()) return;
  // The timer runs on: a QP that waits often would otherwise make two system calls each time.
  const std::lock_guard lock(lock_);
  seat.parked_.splice(seat.parked_.end(), waiting_, seat.node_);
  count_ = waiting_.size();
}

[[gnu::noinline]] void Waiters::try_next(bool asleep) {
  std::unique_lock list(lock_);
  if (waiting_.empty()) return;
  Qp& qp = *waiting_.front();
  waiting_.splice(waiting_.end(), waiting_, waiting_.begin());
  // A QP leaves the list under this lock before it is destroyed.
  const std::unique_lock sends(qp.send_lock(), std::try_to_lock);
  if (!sends) {
    if (asleep) schedule(os::Clock::now() + kShortest);
    return;
  }
  list.unlock();
  qp.ring_doorbell(asleep);
}

void Waiters::try_all() {
  // While the program polls, asking peers to wake us would only cost them system calls.
  const bool asleep = !attended_;
  attended_ = false;
  {
    const std::lock_guard lock(lock_);
    interval_ = asleep ? std::min(2 * interval_, kLongest) : kShortest;
    const os::Instant now = os::Clock::now();
    if (due_ <= now) due_ = os::kNever;
    if (!waiting_.empty()) schedule(now + interval_);
  }
  for (size_t left = count_; left > 0; --left) try_next(asleep);
}

}  // namespace hv::device
