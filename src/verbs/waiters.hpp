// The QPs whose sends wait. A poll of one of a QP's CQs tries them again. For a program that is
// elsewhere the background thread does, when a peer says so and, as a backstop, ever less often by
// a timer.
#pragma once

#include <list>

#include "os/atomic.hpp"
#include "os/event_loop.hpp"
#include "os/spin_lock.hpp"

namespace hv::verbs {

class Sq;

// Thread-safe.
class WaitList {
 public:
  // A QP's node, made beforehand so that waiting allocates nothing. The QP's send lock guards it.
  class Hook {
   public:
    explicit Hook(Sq& sq) : unlisted_{&sq}, node_(unlisted_.begin()) {}
    [[nodiscard]] bool listed() const { return unlisted_.empty(); }

   private:
    friend class WaitList;
    std::list<Sq*> unlisted_;
    std::list<Sq*>::iterator node_;
  };

  void add(Hook& hook);
  void remove(Hook& hook);
  [[nodiscard]] size_t size() const { return size_; }

  // Has the QP whose turn it is try again; the caller holds no lock of a queue. True if the
  // program is at work on that QP.
  bool retry_next(bool polling);

 private:
  os::Relaxed<size_t> size_;
  os::SpinLock lock_;  // Comes after a QP's and a CQ's.
  std::list<Sq*> waiting_;
};

// The background thread's list, of all such QPs.
class Waiters {
 public:
  explicit Waiters(os::EventLoop& loop) : timer_(loop, [this] { retry_all(); }) {}

  // Has the QP tried again by `deadline`; and soon, if its request is `fresh`.
  void add(WaitList::Hook& hook, os::Instant now, os::Instant deadline, bool fresh);
  // The timer runs on: a QP that waits often would otherwise make two system calls each time.
  void remove(WaitList::Hook& hook) { list_.remove(hook); }

  // Has that thread call `step`, under the control mutex, until it returns true.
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
