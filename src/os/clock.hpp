#pragma once

#include <chrono>

namespace hv::os {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::nanoseconds;

constexpr Instant kNever = Instant::max();

// Monotonic nanoseconds, the same for all processes of a host.
inline uint64_t ticks() { return Clock::now().time_since_epoch() / std::chrono::nanoseconds(1); }

}  // namespace hv::os
