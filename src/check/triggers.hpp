// Decides when each --fault spec fires. An occasion is a call, request or packet that it could hit.
#pragma once

#include <atomic>

#include "check/dice.hpp"
#include "check/fault_plan.hpp"

namespace hv::check {

// Counts a process's occasions for each spec. Thread-safe with no lock, as the counts are atomic.
class Triggers {
 public:
  Triggers(const FaultPlan& plan, uint64_t chosen_seed)
      : seed(chosen_seed), specs_(plan.specs), occasions_(specs_.size()) {}

  // Counts one occasion for each spec for which `concerns` is true. Returns the first of those
  // specs that fires, or null.
  template <class Concerns>
  const FaultSpec* fired(Concerns concerns) {
    const FaultSpec* first = nullptr;
    for (size_t i = 0; i < specs_.size(); ++i) {
      if (concerns(specs_[i]) && fires(i) && !first) first = &specs_[i];
    }
    return first;
  }

  const uint64_t seed;
  const os::Instant start = os::Clock::now();

 private:
  bool fires(size_t index) {
    const FaultSpec::When& when = specs_[index].when;
    // Relaxed: the counter orders no other data.
    const uint64_t occasion = occasions_[index].fetch_add(1, std::memory_order_relaxed) + 1;
    return occasion >= when.first && occasion <= when.last &&
           (!when.after || os::Clock::now() >= start + *when.after) &&
           Dice({seed, index, occasion}).passes(when.chance);
  }

  const std::vector<FaultSpec>& specs_;
  std::vector<std::atomic<uint64_t>> occasions_;
};

}  // namespace hv::check
