// The stopped requesters that grace periods have left behind (shm/hazard.hpp). A straggler that
// resumes may still take a receive and publish a CQE, so the queues that it knows must not be
// reused until it has resumed or died.
#pragma once

#include <list>

#include <optional>
#include "base/qp_number.hpp"
#include "os/event_loop.hpp"
#include "os/segment.hpp"
#include "verbs/hazard_scan.hpp"

namespace hv::verbs {

// The control mutex guards it.
class Stragglers {
 public:
  // The stragglers of one grace period.
  struct Group {
    std::vector<Straggler> requesters;
    std::vector<os::Segment::Pin> pins;  // The queues that they may write to.
    std::optional<uint16_t> qp_tag;      // The incarnation of the QP that they are using, if any.
    uint32_t srq = 0;                    // The handle of that QP's SRQ, or 0.
    std::function<void()> ended;         // Called when the last of them has resumed or died.
  };

  explicit Stragglers(os::EventLoop& loop) : timer_(loop, [this] { sweep(); }) {}

  void add(Group group);
  // Ends the groups whose requesters have resumed or died.
  void sweep();

  // One bit for each incarnation of the QP that has stragglers.
  [[nodiscard]] unsigned incarnations_of(uint32_t qpn) const;
  // True if an earlier grace period of some QP has left this straggler behind.
  [[nodiscard]] bool at_a_qp(const Straggler& wanted) const;
  [[nodiscard]] bool any_at_srq(uint32_t handle) const;

 private:
  std::list<Group> groups_;
  os::Duration interval_{};
  os::EventLoop::Timer timer_;
};

}  // namespace hv::verbs
