#include "transport/roce/timer_queue.hpp"

#include <cassert>

namespace hv::roce {

TimerQueue::Entry::Entry() {
  Entries one{{os::kNever, this}};
  spare_ = one.extract(one.begin());
}

TimerQueue::TimerQueue(os::EventLoop& loop, os::EventLoop::Handler handler)
    : timer_(
          loop,
          [this, run = std::move(handler)] {
            try {
              run();
            } catch (const std::exception&) {
              // The timerfd has fired, but schedule() would assume that it is still armed.
              set_tick(os::Instant());
              throw;
            }
          },
          os::EventLoop::Needs::kNoLock) {}

void TimerQueue::place(Entry& entry) {
  assert(lock_.is_locked());
  if (!entry.spare_) entry.spare_ = entries_.extract(entry.place_);
  if (entry.due_ == os::kNever) return;
  entry.spare_.key() = entry.due_;
  entry.place_ = entries_.insert(std::exchange(entry.spare_, {}));
}

os::Instant TimerQueue::earliest() {
  while (!entries_.empty()) {
    const auto [key, entry] = *entries_.begin();
    if (key == entry->due_) return key;
    place(*entry);
  }
  return os::kNever;
}

void TimerQueue::schedule(Entry& entry, os::Instant due) {
  const std::lock_guard held(lock_);
  entry.due_ = due;
  if (entry.spare_ || due < entry.place_->first) place(entry);
  if (due < armed_for()) timer_.set(armed_for_ = due);
}

void TimerQueue::await(os::Instant due) {
  if (due > os::Clock::now() + kWakeUpTime) return;
  while (os::Clock::now() < due) continue;
}

void TimerQueue::cancel(Entry& entry) {
  const std::lock_guard held(lock_);
  entry.due_ = os::kNever;
  place(entry);
}

bool TimerQueue::has_due(os::Instant now) {
  const std::lock_guard held(lock_);
  return earliest() <= now;
}

TimerQueue::Entry* TimerQueue::take_due(os::Instant now) {
  const std::lock_guard held(lock_);
  if (earliest() > now) return nullptr;
  Entry* entry = entries_.begin()->second;
  entry->due_ = os::kNever;
  place(*entry);
  return entry;
}

void TimerQueue::expire_due(os::Instant now) {
  while (Entry* entry = take_due(now)) {
    try {
      entry->expire();
    } catch (const std::exception&) {
      schedule(*entry, now);
      throw;
    }
  }
}

void TimerQueue::set_tick(os::Instant when) {
  const std::lock_guard held(lock_);
  timer_.set(armed_for_ = std::min(when, earliest()));
}

}  // namespace hv::roce
