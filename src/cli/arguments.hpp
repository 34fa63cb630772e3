// The command line.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "environment.hpp"

namespace hv::cli {

enum class Action { kNone, kPs, kTop, kRun, kEnv, kDoctor };

struct Arguments {
  [[nodiscard]] bool takes_settings() const { return action >= Action::kRun; }

  Action action = Action::kNone;
  bool json = false;
  double interval = 1;  // Seconds.
  std::optional<uint64_t> count;
  Variables settings;        // The options that were given, under their variables' names.
  std::span<char*> command;  // A tail of argv, so a null pointer follows it.
};

// Answers --help and --version itself, leaving no action. Throws Failure.
Arguments parse_arguments(std::span<char*> argv);

}  // namespace hv::cli
