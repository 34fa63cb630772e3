// What must be kept, or put right later, for the stopped requesters that a grace period has left
// behind (shm/hazard.hpp). When one resumes it may still take a receive and publish a CQE.
#pragma once

#include <list>

#include <optional>
#include "base/qp_number.hpp"
#include "os/event_loop.hpp"
#include "os/segment.hpp"
#include "verbs/hazard_scan.hpp"

namespace hv::verbs {

// Guarded by the control mutex.
class Stragglers {
 public:
  struct Group {
    std::vector<Straggler> requesters;
    std::vector<os::Segment::Pin> pins;  // The queues that they may write to.
    std::optional<uint16_t> qp_tag;      // The incarnation that they are at.
    uint32_t srq = 0;                    // The handle of its SRQ, if it has one.
    std::function<void()> ended;
  };

  explicit Stragglers(os::EventLoop& loop) : timer_(loop, [this] { sweep(); }) {}

  void add(Group group);
  // Ends the groups whose requesters have resumed or died.
  void sweep();

  // One bit for each incarnation of the QP that has any.
  [[nodiscard]] unsigned incarnations_of(uint32_t qpn) const;
  // True if an earlier grace period of a QP has left it behind.
  [[nodiscard]] bool at_a_qp(const Straggler& wanted) const;
  [[nodiscard]] bool any_at_srq(uint32_t handle) const;

 private:
  std::list<Group> groups_;
  os::Duration interval_{};
  os::EventLoop::Timer timer_;
};

}  // namespace hv::verbs
