// The result of one try of a send WR, on any link.
#pragma once

#include <infiniband/verbs.h>

#include "base/fault.hpp"

namespace hv {

struct Outcome {
  enum class Kind : uint8_t {
    kDone,
    kFailed,
    kNotReady,    // No receive is posted. Counts against rnr_retry.
    kUnanswered,  // Hardware would get no reply. Counts against retry_cnt.
    kBusy,        // A resize or the like is in the way for a moment. Counts against nothing.
    kPending,     // The WR is in flight, and the path will call Sq::finish_oldest() or retry_at().
    kCompleted,   // The path has completed the WR, through Sq::complete_with().
    kUnmapped,    // The peer shares no memory with us, so try packets. Sq never sees this.
  };

  static Outcome failed(ibv_wc_status status, const Fault& fault, uint8_t sge = 0) {
    return {Kind::kFailed, static_cast<uint8_t>(status), 0, sge, fault};
  }
  static Outcome not_ready(uint8_t rnr_timer) {
    return {
        Kind::kNotReady, IBV_WC_RNR_RETRY_EXC_ERR, rnr_timer, 0, {Reason::kNoReceive, "receives"}};
  }
  static Outcome unanswered(const Fault& fault) {
    return {Kind::kUnanswered, IBV_WC_RETRY_EXC_ERR, 0, 0, fault};
  }
  static Outcome pending() { return {Kind::kPending}; }
  static Outcome busy() { return {Kind::kBusy}; }

  [[nodiscard]] bool done() const { return kind == Kind::kDone; }

  Kind kind = Kind::kDone;
  uint8_t status = IBV_WC_SUCCESS;  // The CQE's status: now for kFailed, or when retries run out.
  uint8_t rnr_timer = 0;
  uint8_t sge = 0;  // Which of the WR's SGEs has the fault, if that is about an lkey.
  Fault fault;
};

}  // namespace hv
