// Making a cluster's hosts, and the directory that describes them.
#pragma once

#include <vector>

#include "fabric/cluster/topology.hpp"
#include "os/fd.hpp"

namespace hv::cluster {

// For process 1 of new user, pid, mount and network namespaces. Leaves that process in the
// cluster's directory. The hosts last as long as the descriptors that are returned. Throws
// std::runtime_error, which is a std::system_error if the kernel refused a namespace or a mount.
std::vector<os::Fd> make_hosts(Topology topology);

}  // namespace hv::cluster
