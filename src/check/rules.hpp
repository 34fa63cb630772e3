// The checker's rules. Users name their ids in options, so those are stable. docs/checker.md
// explains each.
#pragma once

#include <array>
#include <string_view>

namespace hv::check {

enum class Level { kNote, kError };

enum class Rule {
  kSqUnsignaledFull,
  kSqFull,
  kRepostedList,
  kSendBufferChanged,
  kCqOverrun,
  kNoReceivePosted,
  kReceiveTooShort,
  kRemoteAccess,
  kLocalAccess,
  kUnmappedWhileRegistered,
  kUseAfterFree,
  kUnaddressableBuffer,
  kReadTargetChanged,
  kObjectsPiledUp,
  kForkSharedPage,
  kUnackedEvents,
  kExtraAcks,
  kWaitUnarmed,
  kMissedNotification,
  kPeerMismatch,
  kPeerLost,
  kMtuMismatch,
  kRdAtomicMismatch,
  kMissingGrh,
  kRoceV1Gid,
  kModifyQpAttr,
  kMissingFence,
  kSrqLastWqe,
  kStaleCompletions,
  kMemlockLimit,
  kFork,
  kStillInUse,
  kBadCall,
  kRefusedCall,
  kFailedRequest,
  kConnectionFailed,
  kDeviceUnused,
  kFailedUnderChaos,
  kInjectedFault,
};

struct RuleEntry {
  std::string_view id;
  Level level;
};

// Indexed by Rule.
constexpr auto kRules = std::to_array<RuleEntry>({
    {"sq-unsignaled-full", Level::kError},
    {"sq-full", Level::kNote},
    {"reposted-list", Level::kError},
    {"send-buffer-changed", Level::kError},
    {"cq-overrun", Level::kError},
    {"no-receive-posted", Level::kError},
    {"receive-too-short", Level::kError},
    {"remote-access", Level::kError},
    {"local-access", Level::kError},
    {"unmapped-while-registered", Level::kError},
    {"use-after-free", Level::kError},
    {"unaddressable-buffer", Level::kError},
    {"read-target-changed", Level::kError},
    {"objects-piled-up", Level::kNote},
    {"fork-shared-page", Level::kNote},
    {"unacked-events", Level::kError},
    {"extra-acks", Level::kError},
    {"wait-unarmed", Level::kError},
    {"missed-notification", Level::kNote},
    {"peer-mismatch", Level::kError},
    {"peer-lost", Level::kNote},
    {"mtu-mismatch", Level::kError},
    {"rd-atomic-mismatch", Level::kError},
    {"missing-grh", Level::kNote},
    {"roce-v1-gid", Level::kNote},
    {"modify-qp-attr", Level::kError},
    {"missing-fence", Level::kNote},
    {"srq-last-wqe", Level::kNote},
    {"stale-completions", Level::kNote},
    {"memlock-limit", Level::kNote},
    {"fork", Level::kError},
    {"still-in-use", Level::kNote},
    {"bad-call", Level::kError},
    {"refused-call", Level::kNote},
    {"failed-request", Level::kError},
    {"connection-failed", Level::kNote},
    {"device-unused", Level::kNote},
    {"failed-under-chaos", Level::kNote},
    {"injected-fault", Level::kNote},
});
static_assert(kRules.size() == static_cast<size_t>(Rule::kInjectedFault) + 1);

}  // namespace hv::check
