// Takes MRs and queues away from requesters, which may be other processes, and may be stopped.
#pragma once

#include "mr/regions.hpp"
#include "verbs/hazard_scan.hpp"

namespace hv::verbs {

class Driver;
class Qp;

// It has no state of its own. Its calls wait for grace periods, so the caller holds no lock unless
// a method says otherwise.
class Revocation final : public mr::Regions::Host {
 public:
  using QpFilter = std::function<bool(const Qp&)>;

  explicit Revocation(Driver& driver) : driver_(driver) {}

  // After a change to an MR's keys or cautions: returns once no request that missed the change can
  // reach the MR's bytes, and the payloads that wait for those bytes are placed.
  void quiesce(uint32_t lkey) override;
  // Waits for the requesters that are now at the chosen QPs, stopped or not. False at the deadline.
  bool await_requesters(const QpFilter& chosen, os::Instant deadline = os::kNever);
  // Returns once `close(true)` is in force for a queue of the chosen QPs, and each requester has
  // either left the queue or will find it closed.
  void shut_out_requesters(const QpFilter& chosen, const std::function<void(bool)>& close);
  // Takes in what peers have written to every CQ. The caller holds the control mutex.
  void absorb_all();

 private:
  void withdrawn() override;
  void place_payloads(uint32_t lkey, std::vector<Straggler> left_behind);

  Driver& driver_;
};

}  // namespace hv::verbs
