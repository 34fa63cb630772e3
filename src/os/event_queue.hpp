// A queue of events behind a descriptor that is readable just when one waits.
#pragma once

#include <sys/eventfd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "os/error.hpp"
#include "os/event_fd.hpp"
#include "os/thread.hpp"

namespace hv::os {

// The counts of one object's events. The mutex of its queue guards them.
struct EventSource {
  unsigned queued = 0;
  int unacknowledged = 0;  // Negative if the program acknowledges more events than it got.
  bool closed = false;
};

// Counts the events that a program has fetched from a queue, until it acknowledges them.
class Acknowledgements {
 public:
  void acknowledge(EventSource& source, unsigned count) {
    const std::lock_guard lock(mutex_);
    source.unacknowledged = static_cast<int>(static_cast<unsigned>(source.unacknowledged) - count);
    if (source.closed) acknowledged_.notify_all();
  }

  int unacknowledged(const EventSource& source) {
    const std::lock_guard lock(mutex_);
    return source.unacknowledged;
  }

  // These two wait for the acknowledgements of a closed source: for a time, or for ever.
  int unacknowledged_after(EventSource& source, std::chrono::nanoseconds timeout) {
    std::unique_lock lock(mutex_);
    acknowledged_.wait_for(lock, timeout, [&] { return source.unacknowledged <= 0; });
    return source.unacknowledged;
  }

  void await_acknowledgements(EventSource& source) {
    std::unique_lock lock(mutex_);
    acknowledged_.wait(lock, [&] { return source.unacknowledged <= 0; });
  }

 protected:
  std::mutex mutex_;  // Also guards the derived class's queue.

 private:
  std::condition_variable acknowledged_;
};

// Thread-safe. Its eventfd is a semaphore, with one token for each queued event.
template <class Event>
class EventQueue : public Acknowledgements {
 public:
  [[nodiscard]] int fd() const { return fd_.get(); }

  void push(EventSource& source, const Event& event) noexcept {
    const std::lock_guard lock(mutex_);
    if (source.closed) return;
    try {
      events_.emplace_back(&source, event);
    } catch (const std::bad_alloc&) {
      return;  // The kernel, too, drops an event for which it has no memory.
    }
    ++source.queued;
    fd_.add(1);
  }

  // Waits as read() does: it is a cancellation point, heeds O_NONBLOCK, and sets errno on failure.
  // It is not instrumented, since a cancellation would leave this frame poisoned for ASan.
  [[gnu::no_sanitize_address]] std::optional<Event> pop() {
    for (;;) {
      if (fd_.read() == 0) return std::nullopt;
      const std::lock_guard lock(mutex_);
      if (stale_tokens_ > 0) {
        --stale_tokens_;
      } else if (!events_.empty()) {
        const auto [source, event] = events_.front();
        events_.pop_front();
        --source->queued;
        ++source->unacknowledged;
        return event;
      }
    }
  }

  // Drops the source's queued events, and any that come later.
  void close(EventSource& source) {
    const std::lock_guard lock(mutex_);
    drop(source);
  }

  // As close(), but returns the dropped events.
  std::vector<Event> withdraw(EventSource& source) {
    const std::lock_guard lock(mutex_);
    std::vector<Event> withdrawn;
    for (auto entry = events_.begin(); withdrawn.size() < source.queued; ++entry) {
      if (entry->first == &source) withdrawn.push_back(entry->second);
    }
    drop(source);
    return withdrawn;
  }

 private:
  void drop(EventSource& source) {
    source.closed = true;
    if (source.queued == 0) return;
    std::erase_if(events_, [&](const auto& entry) { return entry.first == &source; });
    for (; source.queued > 0; --source.queued) {
      // If the token is gone, a reader has taken it, and must find no event for it.
      if (fd_.try_read() == 0) ++stale_tokens_;
    }
  }

  EventFd fd_{EFD_SEMAPHORE};
  std::deque<std::pair<EventSource*, Event>> events_;
  unsigned stale_tokens_ = 0;
};

}  // namespace hv::os
