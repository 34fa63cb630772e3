// A cluster's networks: a bridge for each, and a veth pair from each host to each bridge.
#pragma once

#include <memory>
#include <vector>

#include "fabric/cluster/topology.hpp"

struct nl_sock;

namespace hv::cluster {

// A netlink socket, which acts in the network namespace in which it was made.
using Netlink = std::unique_ptr<nl_sock, void (*)(nl_sock*)>;

// The bridges. They are in a network namespace of their own, which has no address and no other
// interface, so no packet leaves the cluster. Both functions throw std::runtime_error.
class Switch {
 public:
  // Makes the bridges in this process's network namespace.
  explicit Switch(Topology topology);

  // Gives this process's new network namespace the interfaces of `host`. They carry packets once
  // this returns.
  void connect(int host) const;

 private:
  Topology topology_;
  Netlink socket_;
  std::vector<int> bridges_;  // Interface indexes, by network.
};

}  // namespace hv::cluster
