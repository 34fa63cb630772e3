// The variables by which the library knows that its process is in a `hostverbs cluster`.
#pragma once

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>
#include <string>

#include "os/address.hpp"

namespace hv {

// The file that lists the hosts.
constexpr const char* kHostfileVariable = "HOSTVERBS_HOSTFILE";
// The capture file that all hosts share.
constexpr const char* kClusterPcapVariable = "HOSTVERBS_CLUSTER_PCAP";

// The name of this process's host, or "" outside a cluster.
inline std::string cluster_host() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  if (secure_getenv(kHostfileVariable) != nullptr) gethostname(name.data(), name.size() - 1);
  return name.data();
}

// In a cluster, replaces the H of "10.1.0.H" with the host's number, in which each of the host's
// addresses ends. Any other text is returned unchanged.
inline std::string with_host_number(std::string_view text) {
  if (text.ends_with(".H") && secure_getenv(kHostfileVariable) != nullptr) {
    for (const os::InterfaceAddress& entry : os::assigned_addresses()) {
      if (!entry.address.text().starts_with("10.")) continue;
      text.remove_suffix(1);
      return std::string(text) + std::to_string(entry.address.bytes.back());
    }
  }
  return std::string(text);
}

// True if every host records what it sends in this capture file.
inline bool is_cluster_pcap(const std::string& path) {
  const char* shared = secure_getenv(kClusterPcapVariable);
  return shared != nullptr && path == shared;
}

}  // namespace hv
