// The hook of the wrappers in leaving.cpp.
#pragma once

namespace hv::shim {

// Runs before a call that ends or replaces the process without running its destructors. That may be
// in a signal handler, or in the child of a vfork; and an exec may yet fail. abi/open.cpp defines
// it.
void before_leaving() noexcept;

}  // namespace hv::shim
