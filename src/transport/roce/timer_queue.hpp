// The wire's timers, on one timerfd. They need no control mutex.
//
// A QP moves its timer with every packet, nearly always to a later time. Such a move only stores
// the time, and the entry is sorted anew when it reaches the front.
#pragma once

#include <map>

#include "os/event_loop.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

// Thread-safe: `lock_` guards the queue and its entries.
class TimerQueue {
 public:
  class Entry;
  using Entries = std::multimap<os::Instant, Entry*>;

  // One timer. Cancel it before it is destroyed, unless the queue is never used again. expire() is
  // called under the RX lock.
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
    // The entry's node while it is not queued, so that queueing allocates nothing.
    Entries::node_type spare_;
    Entries::iterator place_;
  };

  // `handler` runs on the background thread. It must call expire_due() and end with set_tick(). If
  // it throws, it runs again.
  TimerQueue(os::EventLoop& loop, os::EventLoop::Handler handler);

  void schedule(Entry& entry, os::Instant due);
  // A timerfd wakes a thread tens of microseconds late, which would add much to a short delay. So
  // this lets the entry expire early, and its expire() calls await() for the rest of the time.
  void schedule_exactly(Entry& entry, os::Instant due) { schedule(entry, due - kWakeUpTime); }
  // Spins until `due`, unless that is further off than a wake-up takes.
  static void await(os::Instant due);
  void cancel(Entry& entry);
  [[nodiscard]] bool has_due(os::Instant now);
  // Calls expire() on each entry that is due. An entry that throws stays due.
  void expire_due(os::Instant now);

  // Sets one more time at which to run the handler. Moving the tick to later also moves the
  // timerfd, unlike moving an entry, so that the background thread is not woken.
  void set_tick(os::Instant when);
  [[nodiscard]] os::Instant armed_for() const { return armed_for_; }

 private:
  static constexpr os::Duration kWakeUpTime = std::chrono::microseconds(50);

  void place(Entry& entry);
  os::Instant earliest();
  Entry* take_due(os::Instant now);

  os::SpinLock lock_;  // Comes after a TX batch's lock and the Shaper's.
  Entries entries_;
  os::Relaxed<os::Instant> armed_for_{os::kNever};  // Written under the lock.
  os::EventLoop::Timer timer_;
};

}  // namespace hv::roce
