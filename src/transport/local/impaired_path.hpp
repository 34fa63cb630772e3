// A QP's path across shared memory, with the settings of `hostverbs link` applied.
#pragma once

#include "transport/local/flights.hpp"

namespace hv::transport {

// Passes each WR straight to a LocalPath until that says kPending: the link takes time. From then
// on the WRs go through Flights. The QP's send lock guards it.
class ImpairedPath final : public verbs::Path {
 public:
  ImpairedPath(LocalLink& link, verbs::Qp& qp, std::optional<uint32_t> dest_qpn)
      : qp_(qp), local_(link, qp, dest_qpn) {}

  Outcome execute(const ibv_send_wr& wr, bool asleep) override {
    if (!is_timing()) [[likely]] {
      const Outcome outcome = local_.execute(wr, asleep, LocalPath::Timing::kUntimed);
      if (outcome.kind != Outcome::Kind::kPending) [[likely]]
        return outcome;
    }
    return execute_in_time(wr, asleep);
  }
  void push() override {
    if (is_timing()) flights_->push();
  }
  [[nodiscard]] bool has_begun_waiting() const override {
    return is_timing() || local_.has_begun_waiting();
  }
  void abandon() override {
    if (flights_) flights_->clear();
    local_.abandon();
  }
  void drop_dead_peer() override { local_.drop_dead_peer(); }
  // True while WRs are on their way.
  [[nodiscard]] bool is_timing() const { return flights_ && !flights_->empty(); }

 private:
  [[gnu::noinline]] Outcome execute_in_time(const ibv_send_wr& oldest, bool asleep) {
    try {
      if (!flights_) flights_ = std::make_unique<Flights>(qp_, local_);
    } catch (const std::bad_alloc&) {
      return Outcome::busy();
    }
    return flights_->execute(oldest, asleep);
  }

  verbs::Qp& qp_;
  LocalPath local_;
  std::unique_ptr<Flights> flights_;  // Made at the first impairment, to keep other QPs small.
};

}  // namespace hv::transport
