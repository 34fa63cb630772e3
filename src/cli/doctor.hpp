// `hostverbs doctor`: which fast paths this machine allows, and how to get the others.
#pragma once

#include "base/settings.hpp"

namespace hv::cli {

// Prints a line for each check, and returns whether the device can work on this machine.
bool doctor(const Settings& settings);

}  // namespace hv::cli
