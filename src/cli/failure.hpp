// Errors that end the command, and its exit statuses.
#pragma once

#include <iostream>
#include <stdexcept>
#include <string>

#include "base/settings.hpp"
#include "os/format.hpp"

namespace hv::cli {

// The statuses from 125 up mean what they do for env(1) and timeout(1).
enum class Exit { kUnusable = 1, kUsage = 2, kInternal = 125, kCannotRun = 126, kNotFound = 127 };

// An error that ends the command with a given status. The message is one line.
class Failure : public std::runtime_error {
 public:
  Failure(Exit status, const std::string& message) : runtime_error(message), status_(status) {}
  [[nodiscard]] Exit status() const { return status_; }

 private:
  Exit status_;
};

inline void flush_output() {
  if (!std::cout.flush()) throw Failure(Exit::kInternal, "cannot write to standard output");
}

// Runs `work` and returns its exit status. An exception becomes one line on stderr and a status.
template <class Work>
int exit_status_of(Work work) {
  const auto report = [](const std::exception& error, Exit status) {
    std::cerr << os::format("hostverbs: {}\n", error.what());
    return static_cast<int>(status);
  };
  try {
    const int status = work();
    flush_output();
    return status;
  } catch (const Failure& error) {
    return report(error, error.status());
  } catch (const BadSetting& error) {
    return report(error, Exit::kUsage);
  } catch (const std::exception& error) {
    return report(error, Exit::kInternal);
  }
}

}  // namespace hv::cli
