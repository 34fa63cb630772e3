#pragma once

#include <chrono>

namespace hv::os {

using Clock = std::chrono::steady_clock;
using Instant = Clock::time_point;
using Duration = std::chrono::nanoseconds;

constexpr Instant kNever = Instant::max();

}  // namespace hv::os
