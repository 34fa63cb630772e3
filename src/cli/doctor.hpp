// `hostverbs doctor`: which fast paths this machine allows, and how to get the others.
#pragma once

#include "base/settings.hpp"

namespace hv::cli {

// Prints its findings, and returns whether the device can work here.
bool doctor(const Settings& settings);

}  // namespace hv::cli
