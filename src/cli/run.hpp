// Giving a program the device: `hostverbs run`, `hostverbs env`, and the steps that other
// subcommands share with them.
#pragma once

#include "arguments.hpp"
#include "base/settings.hpp"
#include "environment.hpp"

namespace hv::cli {

int run_main(Arguments& arguments);
int env_main(Arguments& arguments);

// Declares an option for each setting. Parsing puts their values in `given`, by variable name.
void add_setting_options(Arguments& arguments, Variables& given);

// Sets `given` in this process, and checks it together with the inherited variables, so that a bad
// one is reported once and not by each program that opens the device. Throws BadSetting.
Settings adopt_settings(Variables& given);

// Does what all of a program's processes share: starts the output files, and sets the variables
// that preload the device.
void prepare_run(const Settings& settings, const Variables& given);

}  // namespace hv::cli
