#pragma once

#include <sys/random.h>

#include <cstdint>

#include "os/fault.hpp"

namespace hv::os {

inline uint64_t random_bits() {
  uint64_t bits = 0;
  checked(getrandom(&bits, sizeof bits, 0), "getrandom");
  return bits;
}

}  // namespace hv::os
