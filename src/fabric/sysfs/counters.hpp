// The live value of a port's counter, for a process that need not have the device open.
#pragma once

#include "base/counters.hpp"
#include "base/devices.hpp"

namespace hv::sysfs {

// What the processes of this run have counted on the device, including those that have ended; and
// what this user's other processes on this host have, while they run. It reads their segments
// through /proc, so it needs no help from them.
uint64_t read_counter(const DeviceInfo& device, Counter counter);

}  // namespace hv::sysfs
