#include "verbs/stragglers.hpp"

#include <algorithm>

namespace hv::verbs {

void Stragglers::add(Group group) {
  groups_.push_back(std::move(group));
  interval_ = std::chrono::milliseconds(1);
  timer_.set(os::Clock::now() + interval_);
}

void Stragglers::sweep() {
  std::erase_if(groups_, [](Group& group) {
    std::erase_if(group.requesters, [](const Straggler& one) { return one.has_ended(); });
    if (!group.requesters.empty()) return false;
    group.ended();
    return true;
  });
  // A straggler that resumes tells nobody, so look again, ever less often.
  interval_ = std::min<os::Duration>(2 * interval_, std::chrono::milliseconds(500));
  if (!groups_.empty()) timer_.set(os::Clock::now() + interval_);
}

unsigned Stragglers::incarnations_of(uint32_t qpn) const {
  unsigned found = 0;
  for (const Group& group : groups_) {
    if (group.qp_tag && index_of(*group.qp_tag) == index_of(qpn))
      found |= 1U << (*group.qp_tag >> kQpIndexBits);
  }
  return found;
}

bool Stragglers::at_a_qp(const Straggler& wanted) const {
  const auto same = [&](const Straggler& one) {
    return one.record == wanted.record && one.cancelled_at == wanted.cancelled_at;
  };
  return std::ranges::any_of(groups_, [&](const Group& group) {
    return group.qp_tag && std::ranges::any_of(group.requesters, same);
  });
}

bool Stragglers::any_at_srq(uint32_t handle) const {
  return std::ranges::find(groups_, handle, &Group::srq) != groups_.end();
}

}  // namespace hv::verbs
