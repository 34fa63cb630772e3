// Finds the function that a program would have called without us.
#pragma once

#include <dlfcn.h>

#include "os/atomic.hpp"

namespace hv::shim {

// Declare one `constinit`: an allocator may call a wrapper before any constructor, or from inside
// dlsym, so neither a dynamic initializer nor a guarded static will do.
template <class Function>
class Next {
 public:
  explicit constexpr Next(const char* name) : name_(name) {}

  [[nodiscard]] bool found() const { return found_ != nullptr; }

  Function* get() {
    if (!found_) found_ = reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name_));
    return found_;
  }

 private:
  const char* name_;
  os::Relaxed<Function*> found_;
};

}  // namespace hv::shim
