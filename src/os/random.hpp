#pragma once

#include <sys/random.h>

#include <array>
#include <cstdint>

#include "os/error.hpp"

namespace hv::os {

inline uint64_t random_bits() {
  uint64_t bits = 0;
  checked(getrandom(&bits, sizeof bits, 0), "getrandom");
  return bits;
}

// A buffer of random bits, which saves system calls where bits are wanted often. Its owner's lock
// guards it, and a forked child must not use its parent's.
class RandomStock {
 public:
  uint16_t take() {
    if (left_ == 0) {
      checked(getrandom(stock_.data(), sizeof stock_, 0), "getrandom");
      left_ = stock_.size();
    }
    return stock_[--left_];
  }

 private:
  std::array<uint16_t, 128> stock_{};  // Up to 256 bytes, getrandom gives all or fails.
  size_t left_ = 0;
};

}  // namespace hv::os
