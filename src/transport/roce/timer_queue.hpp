// The data path's timers, on one timerfd. They need no control mutex. Thread-safe.
//
// A QP moves its timer with every packet, nearly always to later. That only stores the time: an
// entry is put in its right place when it comes to the front.
#pragma once

#include <map>

#include "os/event_loop.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

class TimerQueue {
 public:
  class Entry;
  using Entries = std::multimap<os::Instant, Entry*>;

  // Cancel one before it is destroyed, unless the queue is not used again.
  class Entry {
   public:
    Entry();
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;

    virtual void expire() = 0;

   protected:
    ~Entry() = default;

   private:
    friend class TimerQueue;
    os::Instant due_ = os::kNever;
    Entries::node_type spare_;  // Its node while it is not queued, so that nothing is allocated.
    Entries::iterator place_;
  };

  // `handler` runs on the background thread. It expires what is due, and ends with set_tick(). If
  // it throws, it runs again.
  TimerQueue(os::EventLoop& loop, os::EventLoop::Handler handler);

  void schedule(Entry& entry, os::Instant due);
  void cancel(Entry& entry);
  [[nodiscard]] bool has_due(os::Instant now);
  // An entry that throws stays due.
  void expire_due(os::Instant now);

  // The tick is one more time to run the handler. Unlike an entry's, moving it to later also moves
  // the timerfd, so that the background thread sleeps on.
  void set_tick(os::Instant when);
  [[nodiscard]] os::Instant armed_for() const { return armed_for_; }

 private:
  void place(Entry& entry);
  os::Instant earliest();
  Entry* take_due(os::Instant now);

  os::SpinLock lock_;  // Comes after a TX batch's.
  Entries entries_;
  os::Relaxed<os::Instant> armed_for_{os::kNever};  // Written under the lock.
  os::EventLoop::Timer timer_;
};

}  // namespace hv::roce
