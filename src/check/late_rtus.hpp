// Chaos for the connection manager: the first message can reach a server before ESTABLISHED does.
#pragma once

#include <map>

#include "verbs/management.hpp"

namespace hv::check {

// Stands before the connection manager, and holds each RTU back until the next thing that happens
// to its connection, which at the latest is the RTU for a retransmitted REP. The control mutex
// guards it.
class LateRtus final : public verbs::Management {
 public:
  explicit LateRtus(verbs::Management& next) : next_(next) {}

  void receive(const verbs::MadPeer& sender, const verbs::Mad& mad) override {
    const verbs::MadIds ids(mad);
    const uint32_t id = ids.second;
    if (!release(id) && ids.attribute == verbs::MadLayout::kRtu && awaits_rtu(id)) {
      forget_ended();
      held_[id] = {sender, mad};
    } else {
      next_.receive(sender, mad);
    }
  }

  void bounce(const verbs::MadPeer& receiver, const verbs::Mad& mad) override {
    release(verbs::MadIds(mad).first);
    next_.bounce(receiver, mad);
  }

  void lose(uint32_t block) override {
    for (auto next = held_.begin(); next != held_.end();) {
      if (const auto& [id, rtu] = *next++; rtu.first.block == block) release(id);
    }
    next_.lose(block);
  }

  [[nodiscard]] bool awaits_rtu(uint32_t id) const override { return next_.awaits_rtu(id); }

 private:
  // Drops the RTUs of connections that have ended with no further message, in amortized constant
  // time.
  void forget_ended() {
    if (held_.size() < next_sweep_) return;
    std::erase_if(held_, [&](const auto& rtu) { return !awaits_rtu(rtu.first); });
    next_sweep_ = 2 * held_.size() + 64;
  }

  bool release(uint32_t id) {
    const auto rtu = held_.extract(id);
    if (rtu) next_.receive(rtu.mapped().first, rtu.mapped().second);
    return !rtu.empty();
  }

  verbs::Management& next_;
  size_t next_sweep_ = 0;
  std::map<uint32_t, std::pair<verbs::MadPeer, verbs::Mad>> held_;  // By our communication id.
};

}  // namespace hv::check
