// The variables that give a program the device.
#pragma once

#include <map>
#include <string>

namespace hv::cli {

using Variables = std::map<std::string, std::string>;

// This process's LD_PRELOAD and ASAN_OPTIONS, with what the device needs added if it is missing.
// Throws Failure.
Variables loader_variables();

// Puts the variables in this process's environment.
void set_variables(const Variables& variables);

// The `export` commands that set the variables in a POSIX shell.
std::string shell_exports(const Variables& variables);

}  // namespace hv::cli
