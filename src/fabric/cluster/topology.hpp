// The names and addresses in a cluster. Hosts count from 1. Network 0 is for TCP, and the networks
// from 1 up are the rails.
#pragma once

#include <string>

#include "os/format.hpp"

namespace hv::cluster {

struct Topology {
  // The init process holds four descriptors for each host, and may have only 1,024.
  static constexpr int kMaxHosts = 128;
  static constexpr int kMaxRails = 16;

  int hosts = 2;
  int rails = 1;
};

inline std::string host_name(int host) { return os::format("node{}", host); }

inline std::string interface_name(int network) {
  return network == 0 ? "eth0" : os::format("rail{}", network);
}

inline std::string device_name(int rail) { return os::format("hostverbs{}", rail - 1); }

// `host` is a number, or a placeholder for one.
std::string ip_address(const auto& host, int network) {
  return os::format("10.{}.0.{}", network, host);
}

// The name that resolves to ip_address().
inline std::string address_name(int host, int network) {
  return network == 0 ? host_name(host) : host_name(host) + "-" + interface_name(network);
}

}  // namespace hv::cluster
