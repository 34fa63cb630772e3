// How long a requester goes on trying one request, on every link. It reads no clock.
#pragma once

#include "device/link.hpp"

namespace hv::device {

// How long an RNR NAK with this code asks the requester to wait.
constexpr os::Duration rnr_delay(uint8_t code) {
  const unsigned step = code % 32 == 0 ? 32 : code % 32;
  return std::chrono::microseconds(step == 1 ? 10 : (step % 2 ? 30 : 20) << (step / 2 - 1));
}
static_assert(rnr_delay(12) == std::chrono::microseconds(640) &&
              rnr_delay(31) == std::chrono::microseconds(491'520) &&
              rnr_delay(0) == std::chrono::microseconds(655'360));

// How long hardware waits before each retry; and with no timeout, so long that repeats cost
// nothing.
constexpr os::Duration ack_timeout(const ibv_qp_attr& attr) {
  return os::Duration(int64_t{4096} << (attr.timeout == 0 ? 31 : attr.timeout));
}

// For counting retries. With no timeout there are none, but a wait should show.
inline os::Duration retry_delay(const Outcome& outcome, const ibv_qp_attr& attr) {
  if (outcome.kind == Outcome::Kind::kNotReady) return rnr_delay(outcome.rnr_timer);
  return attr.timeout == 0 ? std::chrono::seconds(1) : ack_timeout(attr);
}

class RetryTimer {
 public:
  // Notes that the oldest request has met `outcome`. Returns when to give up if it goes on so.
  os::Instant note(const Outcome& outcome, const ibv_qp_attr& attr, os::Instant now) {
    constexpr uint8_t kRetryForever = 7;
    if (outcome.kind == Outcome::Kind::kUnanswered) {
      if (ack_deadline_ == os::kNever && attr.timeout != 0)
        ack_deadline_ = now + (attr.retry_cnt + 1) * ack_timeout(attr);
      return ack_deadline_;
    }
    ack_deadline_ = os::kNever;  // Anything else is an answer.
    if (outcome.kind != Outcome::Kind::kNotReady) return os::kNever;
    if (rnr_deadline_ == os::kNever && attr.rnr_retry != kRetryForever)
      rnr_deadline_ = now + attr.rnr_retry * rnr_delay(outcome.rnr_timer);
    return rnr_deadline_;
  }

  // After progress.
  void reset() { *this = {}; }
  // When retry_cnt runs out, unless an answer comes.
  [[nodiscard]] os::Instant ack_deadline() const { return ack_deadline_; }

 private:
  os::Instant ack_deadline_ = os::kNever;
  os::Instant rnr_deadline_ = os::kNever;
};

}  // namespace hv::device
