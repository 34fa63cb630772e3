// What the tests of several devices share.
#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>

#include <array>

#include "support/peer.hpp"

namespace hv::test {

// Chooses the devices. Call it before the process, or any of its peers, opens one.
inline void use_devices(const char* list = "mlx5_0=127.0.1.1,mlx5_1=127.0.2.1") {
  unsetenv("HOSTVERBS_ADDRESS");
  setenv("HOSTVERBS_DEVICE", list, 1);
}

// A GID as text, such as "::ffff:127.0.0.1", or "::" for an empty entry.
inline std::string gid_text(ibv_context* context, int index) {
  ibv_gid gid{};
  require_zero(ibv_query_gid(context, 1, index, &gid), "ibv_query_gid");
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.raw, text.data(), text.size());
}

inline ibv_port_attr port_of(ibv_context* context) {
  ibv_port_attr port{};
  require_zero(ibv_query_port(context, 1, &port), "ibv_query_port");
  return port;
}

// Runs a test on each link, with two devices.
class OnEachLink : public testing::TestWithParam<std::string> {
 protected:
  OnEachLink() {
    use_devices();
    if (GetParam() == "wire") setenv("HOSTVERBS_WIRE", "1", 1);
    // A fault of packets, though it never fires, sends them through the peers' socket.
    if (GetParam() == "socket") setenv("HOSTVERBS_FAULT", "drop@1000000000", 1);
  }
};

inline auto each_link() { return testing::Values("local", "socket", "wire"); }
inline std::string link_name(const testing::TestParamInfo<std::string>& link) { return link.param; }

}  // namespace hv::test
