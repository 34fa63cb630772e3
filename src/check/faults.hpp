// --fault: makes things go wrong that people cannot make go wrong on hardware.
#pragma once

#include "check/process.hpp"
#include "device/device.hpp"

namespace hv::check {

// Refuses the call if it is due for a fault.
void inject_into(Process& process, const device::Call& call);

std::unique_ptr<device::Observer> make_faults(device::Device& device, Process& process);

}  // namespace hv::check
