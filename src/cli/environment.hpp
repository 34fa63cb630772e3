// The variables that give a program the device.
#pragma once

#include <map>
#include <string>

namespace hv::cli {

using Variables = std::map<std::string, std::string>;

// LD_PRELOAD and ASAN_OPTIONS: this process's values, with what the device needs added once.
// Throws Failure.
Variables loader_variables();

// Sets them in this process.
void set_variables(const Variables& variables);

// Commands for a POSIX shell that set them.
std::string shell_exports(const Variables& variables);

}  // namespace hv::cli
