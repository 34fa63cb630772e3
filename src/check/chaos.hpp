// --chaos: does all that hardware may do, and that lucky programs count on it not to.
#pragma once

#include "check/process.hpp"
#include "verbs/observer.hpp"

namespace hv::check {

// The rest, exact capacities and a late RTU, follows from Profile::awkward.
std::unique_ptr<verbs::Observer> make_chaos(Process& process);

}  // namespace hv::check
