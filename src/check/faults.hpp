// --fault: injects the failures that are hard to cause on hardware, so that error paths get tested.
#pragma once

#include "check/process.hpp"
#include "verbs/driver.hpp"

namespace hv::check {

// At the start of a verb: throws a Refusal if a spec fires for the call, or the device has died.
void inject_into(Process& process, const verbs::Call& call);

// The observer that injects the faults of requests, packets, the port and the power.
std::unique_ptr<verbs::Observer> make_faults(verbs::Driver& driver, Process& process);

}  // namespace hv::check
