// How long a requester retries one WR, on every link. It reads no clock.
#pragma once

#include "base/outcome.hpp"
#include "os/clock.hpp"

namespace hv::transport {

// How long an RNR NAK with this code asks the requester to wait.
constexpr os::Duration rnr_delay(uint8_t code) {
  const unsigned step = code % 32 == 0 ? 32 : code % 32;
  return std::chrono::microseconds(step == 1 ? 10 : (step % 2 ? 30 : 20) << (step / 2 - 1));
}
static_assert(rnr_delay(12) == std::chrono::microseconds(640) &&
              rnr_delay(31) == std::chrono::microseconds(491'520) &&
              rnr_delay(0) == std::chrono::microseconds(655'360));

// The Local ACK Timeout, 4.096 us * 2^timeout. A `timeout` of 0 means none, and gives hours.
constexpr os::Duration ack_timeout(const ibv_qp_attr& attr) {
  return os::Duration(int64_t{4096} << (attr.timeout == 0 ? 31 : attr.timeout));
}

// How long a reliable QP waits for an answer in all, before it gives up.
constexpr os::Duration retry_budget(const ibv_qp_attr& attr) {
  return (attr.retry_cnt + 1) * ack_timeout(attr);
}

// The time that counts as one retry. With no timeout an adapter makes none, but `ps` should show
// the wait.
inline os::Duration retry_delay(const Outcome& outcome, const ibv_qp_attr& attr) {
  if (outcome.kind == Outcome::Kind::kNotReady) return rnr_delay(outcome.rnr_timer);
  return attr.timeout == 0 ? std::chrono::seconds(1) : ack_timeout(attr);
}

// Our requesters retry far more often than an adapter would, so this counts an adapter's time-outs
// instead of tries. One try uses up at most one time-out, however long the process was stopped
// before it. The QP's send lock guards it.
class RetryTimer {
 public:
  // Notes that a try of the oldest WR has met `outcome`. Returns when to give up if that goes on,
  // given a try at least every retry_delay().
  os::Instant note(const Outcome& outcome, const ibv_qp_attr& attr, os::Instant now) {
    constexpr uint8_t kRetryForever = 7;
    if (outcome.kind == Outcome::Kind::kUnanswered) {
      return attr.timeout == 0 ? os::kNever : ack_.note(attr.retry_cnt + 1, ack_timeout(attr), now);
    }
    ack_ = {};  // Any other outcome shows that the peer answers.
    if (outcome.kind != Outcome::Kind::kNotReady || attr.rnr_retry == kRetryForever)
      return os::kNever;
    return rnr_.note(attr.rnr_retry, rnr_delay(outcome.rnr_timer), now);
  }

  // Says that nothing has been in flight since the last note(), so that time does not count.
  void resume(os::Instant now) { ack_.leave_out(os::Duration(), now); }
  // Gives the QP all its retries again, after progress.
  void reset() { *this = {}; }

 private:
  struct Budget {
    os::Instant note(int periods, os::Duration period, os::Instant now) {
      leave_out(period, now);
      if (deadline == os::kNever) deadline = now + periods * period;
      return deadline;
    }

    // Of the time since the last call, counts no more than `counted`.
    void leave_out(os::Duration counted, os::Instant now) {
      if (deadline != os::kNever && last < deadline)
        deadline += std::max(now - last - counted, os::Duration());
      last = now;
    }

    os::Instant deadline = os::kNever;
    os::Instant last;
  };

  Budget ack_;
  Budget rnr_;
};

}  // namespace hv::transport
