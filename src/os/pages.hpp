// Tests what an access to this process's own pages would do, with no signal and no /proc.
#pragma once

#include "os/mapping.hpp"

namespace hv::os {

// Takes the page faults that an access to `bytes` would. False if it would get a signal.
bool fault_in(Range bytes, bool write);

}  // namespace hv::os
