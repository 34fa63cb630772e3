// Grace periods: the wait until no requester's hazard pointer shows what was revoked.
#pragma once

#include <functional>
#include <vector>

#include "os/clock.hpp"
#include "shm/hazard.hpp"

namespace hv::verbs {

using shm::Revoked;

// A stopped requester whose hazard pointer a grace period has cancelled (shm/hazard.hpp).
struct Straggler {
  const shm::HazardRecord* record;
  uint64_t cancelled_at;  // Tells apart the stragglers that have used one record.
  std::function<bool()> has_ended;
};

// The result of a grace period.
struct Grace {
  // Whether a stopped requester may be left behind as a straggler. kCancelOwnToo also leaves a
  // thread of this process that does not finish at once.
  enum class Stopped { kAwait, kCancel, kCancelOwnToo };

  bool over = true;  // False if the deadline came first.
  std::vector<Straggler> stragglers;
};

// Reads the hazard pointers of this process and its peers. Thread-safe.
class HazardScan {
 public:
  // Advances the epoch and waits for a grace period. A stopped peer can make that long, so a
  // caller with no deadline holds no lock.
  virtual Grace await(const Revoked& revoked, os::Instant deadline = os::kNever,
                      Grace::Stopped stopped = Grace::Stopped::kCancel) = 0;

 protected:
  ~HazardScan() = default;
};

}  // namespace hv::verbs
