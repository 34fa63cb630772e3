#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>

#include "failure.hpp"

namespace hv::cli {

// Becoming the program is what passes on its streams, signals and exit status. A null pointer
// follows `command`. Throws Failure.
[[noreturn]] inline void become(std::span<char*> command) {
  execvp(command[0], command.data());
  const int error = errno;
  const std::string_view name = command[0];
  if (error == ENOENT && name.find('/') == std::string_view::npos) {
    throw Failure(Exit::kNotFound, fmt::format("cannot run {:?}: not found in PATH", name));
  }
  throw Failure(error == ENOENT ? Exit::kNotFound : Exit::kCannotRun,
                fmt::format("cannot run {:?}: {}", name, std::strerror(error)));
}

}  // namespace hv::cli
