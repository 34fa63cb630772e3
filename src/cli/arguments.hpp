// The command line.
#pragma once

#include <span>

#include "environment.hpp"

namespace hv::cli {

struct Arguments {
  enum class Action { kNone, kRun, kEnv, kDoctor };

  Action action = Action::kNone;
  Variables settings;        // The options that were given, under their variables' names.
  std::span<char*> command;  // A tail of argv, so a null pointer follows it.
};

// Answers --help and --version itself, leaving no action. Throws Failure.
Arguments parse_arguments(std::span<char*> argv);

}  // namespace hv::cli
