// Why something failed. Every refused call and every error completion has a Fault.
#pragma once

#include "os/error.hpp"

namespace hv {

// Programs see these numbers as `vendor_err`, so a new reason goes at the end.
enum class Reason : uint8_t {
  kNone,
  kSystemCall,
  kUnsupported,
  kBadValue,
  kPastLimit,
  kInUse,
  kWrongState,
  kMissingAttribute,
  kForbiddenAttribute,
  kForeignObject,
  kParentsObject,
  kQueueFull,
  kUnknownKey,
  kOtherPd,
  kOutOfRange,
  kRegionAccess,
  kQpAccess,
  kUnmapped,
  kReserved,  // Never given.
  kMisaligned,
  kBadLength,
  kMtuMismatch,
  kReceiveTooShort,
  kNoReceive,
  kCqOverrun,
  kNoRoute,
  kPeerMissing,
  kPeerDead,
  kPeerNotReady,
  kPeerMismatch,
  kPsnMismatch,
  kQkeyMismatch,
  kNoAnswer,
  kNak,
  kInjected,
  kOtherQp,
  kNoWindow,
  kNoXrcSrq,
  kNoObject,
  kBelowLimit,
  kPageProtection,
  kOverwritten,
  kLinkFault,
  kPortDown,
};
constexpr Reason kLastReason = Reason::kPortDown;

// A reason, with the field concerned, the value that it had, and the value or limit that was
// allowed.
struct Fault {
  Reason reason = Reason::kNone;
  const char* subject = "";  // The field, object or system call. Always a literal.
  uint64_t seen = 0;
  uint64_t allowed = 0;

  explicit operator bool() const { return reason != Reason::kNone; }
};

// A call's errno with its cause. Thrown on the control path, returned on the data path.
struct Refusal : os::Error {
  Refusal(int error_number, const Fault& cause)
      : Error(error_number, cause.subject), fault(cause) {}

  Fault fault;
};

inline Fault fault_of(const os::Error& error) {
  if (const auto* refusal = dynamic_cast<const Refusal*>(&error)) return refusal->fault;
  return {error.wanted != 0 ? Reason::kPastLimit : Reason::kSystemCall, error.subject, error.wanted,
          error.limit};
}

[[noreturn]] inline void refuse(int error, const Fault& fault) { throw Refusal(error, fault); }

inline void require_at_most(const char* field, uint64_t seen, uint64_t allowed,
                            int error = EINVAL) {
  if (seen > allowed) refuse(error, {Reason::kPastLimit, field, seen, allowed});
}

inline void require_supported(const char* field, uint64_t bits, uint64_t supported) {
  if (bits & ~supported) refuse(EOPNOTSUPP, {Reason::kUnsupported, field, bits, supported});
}

}  // namespace hv
