// Marks a thread that may hold the library's locks. The shim's wrappers of free and munmap, which
// libc and the program's callbacks may call from there, then wait for no grace period.
#pragma once

#include <utility>

namespace hv::os {

class InLibrary {
 public:
  InLibrary() : before_(std::exchange(inside_, true)) {}
  ~InLibrary() { inside_ = before_; }
  InLibrary(const InLibrary&) = delete;
  InLibrary& operator=(const InLibrary&) = delete;

  static bool now() { return inside_; }

 private:
  // Any other model reaches the variable through __tls_get_addr, which may call free.
  [[gnu::tls_model("initial-exec")]] static inline thread_local bool inside_ = false;
  bool before_;
};

}  // namespace hv::os
