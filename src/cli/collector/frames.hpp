// Which frames of a stack the user sees, and under what names.
#pragma once

#include "symbols.hpp"

namespace hv::cli {

// The frames of the program and its libraries: not those of the verbs headers, the C and C++
// runtimes, Python's interpreter or GoogleTest.
std::vector<Frame> own_frames(Symbols& symbols, const std::string& stack);

// A C++ function's name without return type, template arguments, parameters and qualifiers.
std::string short_name(const std::string& function);

// As in "Suite.Name", if a GoogleTest body is among the frames. Otherwise empty.
std::string google_test_of(const std::vector<Frame>& frames);

inline std::string base_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

}  // namespace hv::cli
