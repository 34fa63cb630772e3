#include "verbs/waiters.hpp"

#include "verbs/sq.hpp"

namespace hv::verbs {
namespace {

constexpr os::Duration kShortest = std::chrono::milliseconds(1);
constexpr os::Duration kLongest = std::chrono::milliseconds(256);

}  // namespace

void WaitList::add(Hook& hook) {
  if (std::exchange(hook.listed_, true)) return;
  const std::lock_guard lock(lock_);
  waiting_.push_back(hook.node_);
  size_.add();
}

void WaitList::remove(Hook& hook) {
  if (!hook.listed_) return;
  hook.listed_ = false;
  const std::lock_guard lock(lock_);
  waiting_.erase(hook.node_);
  size_ = size_ - 1;
}

[[gnu::noinline]] bool WaitList::retry_next(bool polling) {
  std::unique_lock list(lock_);
  auto* turn = waiting_.first();
  if (!turn) return false;
  waiting_.erase(*turn);
  waiting_.push_back(*turn);
  Sq& sq = turn->item;
  // A queue leaves the list under the list's lock before it is destroyed, so it is alive here.
  const std::unique_lock sends(sq.lock(), std::try_to_lock);
  if (!sends) return true;
  list.unlock();
  return sq.retry(polling);
}

void Waiters::schedule(os::Instant due) {
  if (due >= due_) return;
  due_ = due;
  timer_.set(due);
}

void Waiters::add(WaitList::Hook& hook, os::Instant now, os::Instant deadline, bool fresh) {
  list_.add(hook);
  const std::lock_guard lock(lock_);
  if (fresh) interval_ = kShortest;
  schedule(std::min(deadline, now + interval_));
}

void Waiters::defer(std::function<bool()> step) {
  std::list<std::function<bool()>> node{std::move(step)};
  const std::lock_guard lock(lock_);
  deferred_.splice(deferred_.end(), node);
  interval_ = kShortest;
  schedule(os::Clock::now() + interval_);
}

void Waiters::retry_all() {
  std::unique_lock lock(lock_);
  interval_ = std::min(2 * interval_, kLongest);
  if (due_ <= os::Clock::now()) due_ = os::kNever;
  auto steps = std::exchange(deferred_, {});
  lock.unlock();
  steps.remove_if([](const auto& step) { return step(); });
  bool attended = false;
  for (size_t left = list_.size(); left > 0; --left) attended |= list_.retry_next(false);
  lock.lock();
  deferred_.splice(deferred_.begin(), steps);
  // The program may stop polling at any moment, and no peer has been asked to wake us.
  if (attended) interval_ = kShortest;
  if (list_.size() > 0 || !deferred_.empty()) schedule(os::Clock::now() + interval_);
}

}  // namespace hv::verbs
