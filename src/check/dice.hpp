// The random choices of chaos and faults.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace hv::check {

// SplitMix64. The standard library's distributions differ between implementations, and a seed must
// give the same choices everywhere. Its owner's lock guards it.
class Dice {
 public:
  explicit Dice(std::initializer_list<uint64_t> seeds) {
    for (const uint64_t seed : seeds) state_ = next() ^ seed;
  }

  uint64_t between(uint64_t least, uint64_t most) { return least + next() % (most - least + 1); }
  bool one_in(uint64_t count) { return next() % count == 0; }
  bool passes(double chance) { return static_cast<double>(next() >> 11) * 0x1p-53 < chance; }

 private:
  uint64_t next() {
    uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }

  uint64_t state_ = 0;
};

}  // namespace hv::check
