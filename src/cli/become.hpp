#pragma once

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <span>
#include <vector>

#include "failure.hpp"

namespace hv::cli {

// Replaces this process with `command`, found in PATH, so that the program has the command's
// streams, signals and exit status with no process in between. A null pointer must follow
// `command`. Throws Failure.
[[noreturn]] inline void become(std::span<char*> command) {
  execvp(command[0], command.data());
  const int error = errno;
  const std::string_view name = command[0];
  if (error == ENOENT && name.find('/') == std::string_view::npos) {
    throw Failure(Exit::kNotFound, os::format("cannot run {:?}: not found in PATH", name));
  }
  throw Failure(error == ENOENT ? Exit::kNotFound : Exit::kCannotRun,
                os::format("cannot run {:?}: {}", name, std::strerror(error)));
}

// Replaces this process with a program that the user did not name, whose path is words[0]. If that
// fails the installation is at fault, so the Failure has the status kInternal.
[[noreturn]] inline void become_helper(std::vector<std::string> words) {
  std::vector<char*> argv;
  argv.reserve(words.size() + 1);
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);
  execv(argv[0], argv.data());
  throw Failure(Exit::kInternal, os::format("cannot run {:?}: {}", words[0], std::strerror(errno)));
}

}  // namespace hv::cli
