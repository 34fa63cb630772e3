// --fault: makes things go wrong that people cannot make go wrong on hardware.
#pragma once

#include "check/process.hpp"
#include "verbs/driver.hpp"

namespace hv::check {

// Refuses the call if it is due for a fault.
void inject_into(Process& process, const verbs::Call& call);

std::unique_ptr<verbs::Observer> make_faults(verbs::Driver& driver, Process& process);

}  // namespace hv::check
