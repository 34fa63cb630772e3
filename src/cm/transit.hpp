// What `hostverbs link` does to the MADs between the processes of one host. Those on the wire are
// packets, and fare as all packets do.
#pragma once

#include <functional>
#include <map>

#include "verbs/driver.hpp"

namespace hv::cm {

// Loses the MADs that arrive over an impaired link, or holds them for its delay. The receiver does
// that for the settings of both ends, so none is applied twice. The control mutex guards it.
class Transit {
 public:
  explicit Transit(verbs::Driver& driver)
      : driver_(driver), timer_(driver.loop, [this] { release(); }) {}

  // True if the sender's MAD is not to be handled now. Unless the MAD is lost, `handle` is called
  // later, with a sender for which this gives false.
  template <class Handle>
  bool takes(verbs::MadPeer sender, Handle handle) {
    if (sender.by_wire() || std::exchange(sender.has_crossed, 1) != 0) return false;
    const fabric::Crossing crossing = crossing_from(sender);
    if (crossing.blocked || crossing.loses_packet() || held_.size() >= kMostHeld) return true;
    return holds(sender.block, crossing.delay, [=] { handle(sender); });
  }

  // True if `step` is to run later: after `delay`, and after the held MADs of the block.
  template <class Step>
  bool holds(uint32_t block, os::Duration delay, Step step) {
    const std::optional<os::Instant> due = due_for(block, delay);
    if (due) add(*due, {block, std::move(step)});
    return due.has_value();
  }

 private:
  static constexpr size_t kMostHeld = 1 << 14;  // More are lost, and retransmitted.

  struct Held {
    uint32_t block;
    std::function<void()> step;
  };

  [[nodiscard]] fabric::Crossing crossing_from(const verbs::MadPeer& sender) const;
  [[nodiscard]] std::optional<os::Instant> due_for(uint32_t block, os::Duration delay) const;
  void add(os::Instant due, Held held);
  void release();

  verbs::Driver& driver_;
  std::multimap<os::Instant, Held> held_;
  os::EventLoop::Timer timer_;
};

}  // namespace hv::cm
