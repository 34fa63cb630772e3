// How late chaos makes things.
#pragma once

#include "check/dice.hpp"
#include "os/clock.hpp"

namespace hv::check {

// Chooses the delays of one stream of events, such as a QP's requests. The first events are all
// late, so that a short test meets delays. Later only some are, so that a long test ends. Its
// owner's lock guards it.
class Pace {
 public:
  // `object` and `stream` tell its choices from those of other Paces with the seed. The first
  // `very_late` delays outlast the time slices for which a busy machine holds up a peer.
  Pace(uint64_t seed, uint64_t object, uint64_t stream, uint64_t very_late = 0)
      : dice({seed, object, stream}), very_late_(very_late) {}

  bool next_is_late() { return ++events_ <= 256 || dice.one_in(16); }
  // The bounds are in microseconds.
  os::Duration next_delay(uint64_t least, uint64_t most) {
    const uint64_t delay = next_is_late() ? dice.between(least, most) : 0;
    return std::chrono::microseconds(events_ <= very_late_ ? 32 * delay : delay);
  }

  Dice dice;

 private:
  uint64_t very_late_;
  uint64_t events_ = 0;
};

}  // namespace hv::check
