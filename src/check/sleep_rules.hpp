// The rules about a program that waits for a completion event which will never come.
#pragma once

#include <list>

#include "check/reporter.hpp"
#include "verbs/cq.hpp"

namespace hv::check {

// A program may wait in poll or epoll, where the library cannot see it. So the background thread
// looks at each CQ that has a channel, a few times a second. State::mutex guards the lists.
class SleepRules {
 public:
  // What the program has done with one such CQ. Its threads write the atomics with no lock.
  struct WatchedCq {
    explicit WatchedCq(verbs::Cq& watched) : cq(watched) {}

    verbs::Cq& cq;
    os::Relaxed<bool> was_polled;  // Since the last look.
    os::Relaxed<bool> was_ever_polled;
    os::Relaxed<bool> was_ever_armed;
    os::Relaxed<Site> armed_at;
    os::Relaxed<uint32_t> leftovers;  // Unpolled CQEs from before the arming, which raise no event.
    os::Relaxed<bool> is_reported;    // Its present neglect is.
    // State::mutex guards the rest. Looks are counted because a clock would also count the time for
    // which the process was stopped.
    uint64_t neglected_looks = 0;
    Hang hang;
  };

  SleepRules(verbs::Driver& driver, Reporter& reporter);

  // The caller holds the control mutex, also when it releases the result.
  std::shared_ptr<WatchedCq> watch(verbs::Cq& cq);
  // The program has polled or armed the CQ.
  void attended(WatchedCq& watched);
  // For a thread that is about to block in ibv_get_cq_event, and holds no lock. It keeps the result
  // until it wakes.
  std::shared_ptr<void> watch(verbs::Channel& channel);

 private:
  struct Sleeper {
    const verbs::Channel* channel;
    Site site;
    uint64_t unarmed_looks = 0;  // In a row.
    Hang hang;
  };
  // Shared with the sleepers, since a thread may still sleep when the device is closed.
  struct State {
    std::mutex mutex;  // Comes after the device's locks, and before the reporter's.
    std::list<Sleeper> sleepers;
    std::multimap<const verbs::Channel*, WatchedCq> cqs;
    bool ticking = false;
  };

  // The callers of these hold State::mutex, but for tick().
  void keep_ticking();
  void tick();
  void look_at(Sleeper& sleeper);
  void look_at(WatchedCq& watched);
  [[nodiscard]] const Sleeper* sleeper_on(const verbs::Channel* channel) const;
  Finding describe_leftovers(const WatchedCq& watched, const Sleeper* sleeper);
  Finding describe_unarmed(const WatchedCq& watched, uint32_t completions);

  Reporter& reporter_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  os::EventLoop::Timer timer_;
};

}  // namespace hv::check
