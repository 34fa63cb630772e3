// Loopback addresses that no other test has.
#pragma once

#include <netinet/in.h>
#include <unistd.h>

#include <cstdlib>

#include "os/address.hpp"

namespace hv::test {

// `host` is 1, 2 or 3. Ask before forking.
inline os::Address private_address(uint32_t host) {
  return os::Address::from_v4(
      htonl(127U << 24 | static_cast<uint32_t>(getpid()) % (1 << 22) << 2 | host));
}

inline os::Address move_device_to_private_address(uint32_t host = 1) {
  setenv("HOSTVERBS_ADDRESS", private_address(host).text().c_str(), 1);
  return private_address(host);
}

}  // namespace hv::test
