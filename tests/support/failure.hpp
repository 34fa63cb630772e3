// How the helpers fail a test without including GoogleTest.
#pragma once

#include <cerrno>
#include <string>
#include <system_error>

namespace hv::test {

// Fails the running test and returns, for use in destructors.
void add_failure(const std::string& message);

// These end the running test by an exception.
inline void require_zero(int error, const char* what) {
  if (error != 0) throw std::system_error(error < 0 ? errno : error, std::generic_category(), what);
}

inline void require(bool succeeded, const char* what) { require_zero(succeeded ? 0 : -1, what); }

}  // namespace hv::test
