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
    if (!found_) [[unlikely]]
      find();
    return found_;
  }

 private:
  [[gnu::noinline]] void find() {
    void* next = dlsym(RTLD_NEXT, name_);
    // Nothing follows us if libc was loaded first. Only our own calls reach the wrappers then.
    found_ = reinterpret_cast<Function*>(next ? next : dlsym(RTLD_DEFAULT, name_));
  }

  const char* name_;
  os::Relaxed<Function*> found_;
};

}  // namespace hv::shim
