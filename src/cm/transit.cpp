#include "cm/transit.hpp"

namespace hv::cm {

fabric::Crossing Transit::crossing_from(const verbs::MadPeer& sender) const {
  fabric::Page* ours = &*driver_.links.page();
  fabric::Page* theirs = nullptr;
  // A first REQ comes before its sender's page does. That is ours, if our run has its address.
  const std::optional<verbs::MappedProcess> process = driver_.peers().mapped_process(sender.block);
  if (process) {
    theirs = process->page;
  } else if (ours->is_impaired() && ours->find_port(sender.theirs)) {
    theirs = ours;
  }
  return {{theirs, sender.theirs}, {ours, sender.ours}};
}

std::optional<os::Instant> Transit::due_for(uint32_t block, os::Duration delay) const {
  std::optional<os::Instant> due;
  if (delay > os::Duration()) due = os::Clock::now() + delay;
  const auto last = std::find_if(held_.rbegin(), held_.rend(),
                                 [&](const auto& held) { return held.second.block == block; });
  return last == held_.rend() ? due : std::max(due, std::optional(last->first));
}

void Transit::add(os::Instant due, Held held) {
  held_.emplace(due, std::move(held));
  timer_.set(held_.begin()->first);
}

// The timer is set first, so that a step which throws leaves the others due.
void Transit::release() {
  if (held_.empty()) return;
  const Held first = std::move(held_.extract(held_.begin()).mapped());
  if (!held_.empty()) timer_.set(held_.begin()->first);
  first.step();
}

}  // namespace hv::cm
