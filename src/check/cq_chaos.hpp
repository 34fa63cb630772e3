// Chaos for a CQ: it withholds CQEs for a while, and raises events when no CQE is there yet.
#pragma once

#include "check/qp_chaos.hpp"

namespace hv::check {

// The CQ's oldest CQEs are released, and the rest are withheld. CQEs of one queue stay in order,
// and those of different queues do not. The CQ's lock guards it.
class CqChaos final : public verbs::CqObserver {
 public:
  // `number` counts the process's CQs, so that a seed gives a CQ the same choices in every run.
  CqChaos(Process& process, verbs::Cq& cq, uint64_t number)
      : process_(process), cq_(cq), pace_(process.chaos_seed, number, 3) {}

  [[nodiscard]] bool withholds() const override { return true; }
  [[nodiscard]] uint32_t withheld() const override { return cq_.count() - released_; }
  void release_all() override;
  void removing(uint32_t place) override { released_ -= place < released_; }
  void event_due() override { look_again(os::Duration()); }
  void absorbed(bool polling) override;
  void polled(int completions) override;
  void arming() override;

 private:
  // `place` counts from the oldest withheld CQE.
  const queue::Completion& withheld_at(uint32_t place) { return cq_.peek(released_ + place); }
  [[nodiscard]] verbs::Qp& qp_of(const queue::Completion& completion) const;
  [[nodiscard]] bool is_premature(const queue::Completion& completion) const;
  CqeDelay& delay_of(const queue::Completion& completion, os::Instant now);
  os::Duration release_due();
  void release(uint32_t place);
  void wake_early(const queue::Completion& completion, os::Instant now);
  void look_again(os::Duration delay);
  void log(ChaosAct act) { log_chaos(process_, act, process_.reporter.stacks.here()); }

  Process& process_;
  verbs::Cq& cq_;
  Pace pace_;
  uint32_t released_ = 0;
  bool wakes_early_ = false;  // The present arming gets its event before its CQE.
  // After such an event nothing is released until the program has polled, or until this time.
  os::Instant empty_until_;
  bool receive_passed_send_ = false;  // Since the last poll that returned a CQE.
};

}  // namespace hv::check
