// The exception that the operating system's wrappers throw.
#pragma once

#include <cerrno>
#include <cstdint>
#include <exception>

namespace hv::os {

// An errno, with the system call that gave it or the resource that ran out.
struct Error : std::exception {
  Error(int error_number, const char* failed, uint64_t amount = 0, uint64_t most = 0)
      : error(error_number), subject(failed), wanted(amount), limit(most) {}
  [[nodiscard]] const char* what() const noexcept override { return subject; }

  int error;
  const char* subject;  // Always a literal.
  uint64_t wanted;      // Not 0 if the cause is a resource's `limit`.
  uint64_t limit;
};

// Passes on the result of a system call, or throws its errno.
template <class Result>
Result checked(Result result, const char* call) {
  if (result < 0) throw Error(errno, call);
  return result;
}

}  // namespace hv::os
