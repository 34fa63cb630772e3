// The send queues whose WRs wait, and who retries them. A poll of either of a QP's CQs does. For a
// program that is not polling, the background thread does when a peer wakes it and, in case no
// wake-up comes, by a timer that backs off.
#pragma once

#include <list>

#include "os/atomic.hpp"
#include "os/event_loop.hpp"
#include "os/intrusive_list.hpp"
#include "os/spin_lock.hpp"

namespace hv::verbs {

class Sq;

// A round-robin list of waiting send queues. Thread-safe: `lock_` guards it.
class WaitList {
 public:
  // A send queue's place in the list. The send lock guards `listed_`.
  class Hook {
   public:
    explicit Hook(Sq& sq) : node_(sq) {}
    [[nodiscard]] bool listed() const { return listed_; }

   private:
    friend class WaitList;
    os::IntrusiveList<Sq>::Hook node_;
    bool listed_ = false;
  };

  void add(Hook& hook);
  void remove(Hook& hook);
  [[nodiscard]] size_t size() const { return size_; }

  // Retries the send queue whose turn it is; the caller holds no queue's lock. True if the program
  // is using that queue, so that it will retry by itself.
  bool retry_next(bool polling);

 private:
  os::Relaxed<size_t> size_;
  // Comes after the send lock and a CQ's lock, so its holder may only try to take a send lock.
  os::SpinLock lock_;
  os::IntrusiveList<Sq> waiting_;
};

// The background thread's list of all waiting send queues. Thread-safe.
class Waiters {
 public:
  explicit Waiters(os::EventLoop& loop) : timer_(loop, [this] { retry_all(); }) {}

  // Has the queue retried by `deadline`; and soon, if its WR has only just begun to wait (`fresh`).
  void add(WaitList::Hook& hook, os::Instant now, os::Instant deadline, bool fresh);
  // Leaves the timer running, since a QP that waits often would otherwise make two system calls
  // each time.
  void remove(WaitList::Hook& hook) { list_.remove(hook); }

  // Has the background thread call `step`, under the control mutex, until it returns true.
  void defer(std::function<bool()> step);

  // For the background thread.
  void retry_all();

 private:
  void schedule(os::Instant due);

  WaitList list_;
  os::SpinLock lock_;  // Guards the rest.
  std::list<std::function<bool()>> deferred_;
  os::Duration interval_{};
  os::Instant due_ = os::kNever;
  os::EventLoop::Timer timer_;
};

}  // namespace hv::verbs
