// The rules about a program that sleeps on a completion channel, and may never wake.
#pragma once

#include <list>

#include "check/reporter.hpp"
#include "verbs/cq.hpp"

namespace hv::check {

class SleepRules {
 public:
  SleepRules(verbs::Driver& driver, Reporter& reporter);

  // For a thread that is about to block in ibv_get_cq_event. It has no lock.
  std::shared_ptr<void> watch(verbs::Channel& channel);

  // These have the CQ's lock. `count` completions are from before its arming, and raise no event.
  void leave_behind(verbs::Cq& cq, uint32_t count);
  void forget(verbs::Cq& cq);

 private:
  struct Sleeper {
    const verbs::Channel* channel;
    Site site;
    // In a row. A clock would also count the time for which the process was stopped.
    uint64_t unarmed_looks = 0;
  };
  struct Leftovers {
    uint32_t count;
    Site armed_at;
    os::Instant since;
  };
  // A thread may still sleep when the device is closed.
  struct State {
    std::mutex mutex;  // Comes after the device's locks, and before the reporter's.
    std::list<Sleeper> sleepers;
    std::map<const verbs::Cq*, Leftovers> leftovers;
    bool ticking = false;
  };

  void keep_ticking();
  void tick();
  void report_missed(const verbs::Cq& cq, const Leftovers& left, Site asleep_at);

  verbs::Driver& driver_;
  Reporter& reporter_;
  const std::shared_ptr<State> state_ = std::make_shared<State>();
  os::EventLoop::Timer timer_;
};

}  // namespace hv::check
