// The hooks of the wrappers in leaving.cpp and closing.cpp. abi/open.cpp defines them.
#pragma once

#include "os/atomic.hpp"

namespace hv::shim {

// Runs before a call that ends or replaces the process without running its destructors. That may be
// in a signal handler, or in the child of a vfork; and an exec may yet fail.
void before_leaving() noexcept;

// The open device's first descriptor, or -1. A program that closes this descriptor is closing all
// of them.
inline constinit os::Relaxed<int> first_descriptor{-1};
// Runs before a call that closes `first_descriptor`, perhaps in the child of a vfork.
void before_closing_all() noexcept;

}  // namespace hv::shim
