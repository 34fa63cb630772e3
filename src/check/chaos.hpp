// --chaos: takes the liberties that hardware may take, so that a program which works by luck fails.
#pragma once

#include "check/process.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

// Exact capacities, and finding a dead peer only by retries, are not its work but the Profile's.
std::unique_ptr<verbs::Observer> make_chaos(Process& process);

}  // namespace hv::check
