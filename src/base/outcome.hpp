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
    kBusy,        // Something is in the way for a moment.
    kPending,     // The path has taken it on, and calls Sq::finish_oldest().
    kCompleted,   // The path has passed it to Sq::complete_with().
    kUnmapped,    // The peer shares no memory with us. Only between the links.
  };

  static Outcome failed(ibv_wc_status status, const Fault& fault) {
    return {Kind::kFailed, static_cast<uint8_t>(status), 0, fault};
  }
  static Outcome not_ready(uint8_t rnr_timer) {
    return {Kind::kNotReady, IBV_WC_RNR_RETRY_EXC_ERR, rnr_timer, {Reason::kNoReceive, "receives"}};
  }
  static Outcome unanswered(const Fault& fault) {
    return {Kind::kUnanswered, IBV_WC_RETRY_EXC_ERR, 0, fault};
  }
  static Outcome pending() { return {Kind::kPending}; }
  static Outcome busy() { return {Kind::kBusy}; }

  [[nodiscard]] bool done() const { return kind == Kind::kDone; }

  Kind kind = Kind::kDone;
  uint8_t status = IBV_WC_SUCCESS;  // At once, or when the retries run out.
  uint8_t rnr_timer = 0;
  Fault fault;
};

}  // namespace hv
