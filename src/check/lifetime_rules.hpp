// The rules on what is still alive when the program closes the device, exits or forks.
#pragma once

#include <memory>

#include "check/checker.hpp"

namespace hv::check {

std::unique_ptr<verbs::Observer> make_lifetime_rules(Checker& checker);

// The program has called ibv_fork_init, perhaps before it opened a device.
void note_fork_init();

}  // namespace hv::check
