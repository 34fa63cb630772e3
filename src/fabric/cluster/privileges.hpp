// The ids and capabilities of a cluster's processes. All functions throw std::system_error.
#pragma once

#include <sys/types.h>

namespace hv::cluster {

// Lets the child `process`, which is in a new user namespace, keep this process's ids there.
void map_ids(pid_t process);

// Lets the programs that this process executes enter other hosts, and configure and capture on the
// cluster's interfaces. These capabilities have no effect outside the user namespace.
void pass_on_capabilities();

// For the init process. The kernel shows /proc/1/cwd only to a process that has every capability of
// init, and a program may give up its own.
void drop_capabilities();

}  // namespace hv::cluster
