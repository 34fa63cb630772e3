// The QPs whose sends wait. A polling program tries them again itself. For one that is elsewhere
// the background thread does, when a peer says so and, as a backstop, ever less often by a timer.
#pragma once

#include <list>

#include "os/atomic.hpp"
#include "os/event_loop.hpp"
#include "os/spin_lock.hpp"

namespace hv::device {

class Qp;

class Waiters {
 public:
  // A QP's list node, made beforehand so that waiting allocates nothing. Its send CQ's lock guards
  // it.
  class Seat {
   public:
    explicit Seat(Qp& qp) : parked_{&qp}, node_(parked_.begin()) {}

   private:
    friend class Waiters;
    std::list<Qp*> parked_;
    std::list<Qp*>::iterator node_;
  };

  explicit Waiters(os::EventLoop& loop) : timer_(loop, [this] { try_all(); }) {}

  // Has the QP tried again by `deadline`; and soon, if its request is `fresh`.
  void add(Seat& seat, os::Instant now, os::Instant deadline, bool fresh);
  void remove(Seat& seat);

  // For the program's threads, which hold no lock.
  void try_one() {
    if (count_ != 0) [[unlikely]] {
      attended_ = true;
      try_next(false);
    }
  }

  // For the background thread.
  void try_all();

 private:
  void try_next(bool asleep);
  void schedule(os::Instant due);

  os::Relaxed<size_t> count_;
  os::Relaxed<bool> attended_;
  os::SpinLock lock_;  // Comes after a CQ's.
  std::list<Qp*> waiting_;
  os::Duration interval_{};
  os::Instant due_ = os::kNever;
  os::EventLoop::Timer timer_;
};

}  // namespace hv::device
