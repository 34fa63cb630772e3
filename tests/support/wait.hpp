// Waiting without depending on the machine's speed.
#pragma once

#include <chrono>
#include <cstdlib>
#include <thread>

namespace hv::test {

using Clock = std::chrono::steady_clock;

// How long something that must happen may take. Only a failing test waits this long.
inline constexpr std::chrono::seconds kDeadline{30};

// How long to watch for something that must not happen. A slow machine can only hide a fault.
inline constexpr std::chrono::milliseconds kGlance{10};

// True in the run of a suite whose requests travel as packets.
inline bool on_the_wire() { return getenv("HOSTVERBS_WIRE") != nullptr; }

// Whether `condition` became true in time. Gives the processor away, as the peer may need it.
template <class Condition>
bool eventually(Condition condition, Clock::duration limit = kDeadline) {
  const auto end = Clock::now() + limit;
  for (int tries = 0; Clock::now() < end; ++tries) {
    if (condition()) return true;
    // Beside a busy process a yield costs a whole time slice, so spin a little and then sleep.
    if (tries >= 50) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return condition();
}

}  // namespace hv::test
