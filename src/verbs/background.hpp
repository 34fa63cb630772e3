// What the background thread does for the verbs objects: it handles wake-ups from peers, and the
// work that the program's threads defer because they hold a queue's lock.
#pragma once

#include <array>

#include "os/event_loop.hpp"
#include "os/spin_lock.hpp"
#include "queue/cq_ring.hpp"
#include "verbs/wake_up.hpp"

namespace hv::verbs {

class Cq;
class Driver;

class Background {
 public:
  Background(Driver& driver, os::EventLoop& loop);

  // Has the background thread attend to a wake-up, within `delay`. The caller may hold any lock.
  void defer(WakeUp wake_up, os::Duration delay = {});
  // Wakes the requesters that sleep for want of a receive, now or soon. The caller holds no lock.
  void announce_receives();

  // The background thread calls the rest, under the control mutex.
  void attend(WakeUp wake_up);
  // Frees the CQ entries and receive WQEs that a peer had claimed when it died.
  void forget_peer(queue::Token token);
  // Gives new paths to the QPs that were connected to a block before its holder turned out to
  // share no memory with us.
  void reopen_paths(uint32_t block);

 private:
  // Of fixed size, since the data path must not allocate. Overflow becomes one kEverything.
  struct DeferredWakeUps {
    std::array<WakeUp, 256> wake_ups;
    size_t count = 0;
    os::Instant due = os::kNever;
  };

  void run_deferred();
  void attend_cq(Cq& cq);
  void wake_senders();

  Driver& driver_;
  os::Relaxed<os::Instant> next_waking_;  // Requesters are not woken again before this.
  os::SpinLock lock_;                     // Guards `deferred_`, and comes after every other lock.
  DeferredWakeUps deferred_;
  os::EventLoop::Timer timer_;
};

}  // namespace hv::verbs
