// How the command gives up.
#pragma once

#include <stdexcept>
#include <string>

namespace hv::cli {

// From 125 up, these are the statuses of env(1) and timeout(1).
enum class Exit { kUnusable = 1, kUsage = 2, kInternal = 125, kCannotRun = 126, kNotFound = 127 };

// Its message is one line.
class Failure : public std::runtime_error {
 public:
  Failure(Exit status, const std::string& message) : runtime_error(message), status_(status) {}
  [[nodiscard]] Exit status() const { return status_; }

 private:
  Exit status_;
};

}  // namespace hv::cli
