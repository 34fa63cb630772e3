// What a port counts, for the sysfs tree.
#pragma once

#include <cstddef>

namespace hv {

enum class Counter : size_t {
  kSentBytes,
  kReceivedBytes,
  kRetries,
  kRnrRetries,
  kDroppedSends,
  kDroppedPackets,
  kSendErrors,
  kReceiveErrors,
};
constexpr size_t kCounters = static_cast<size_t>(Counter::kReceiveErrors) + 1;

}  // namespace hv
