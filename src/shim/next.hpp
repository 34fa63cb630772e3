// Finds the function that a program would have called without us.
#pragma once

#include <dlfcn.h>

#include "os/atomic.hpp"

namespace hv::shim {

// Always inlined, so that no copy that a sanitizer has instrumented runs before the sanitizer.
[[gnu::always_inline]] inline void* next_definition(const char* name) {
  void* next = dlsym(RTLD_NEXT, name);
  // Nothing follows us if libc was loaded first.
  return next ? next : dlsym(RTLD_DEFAULT, name);
}

// Caches the next definition of one wrapped function. It needs no lock, since every thread finds
// the same address. Declare each `constinit`: an allocator may call a wrapper before any
// constructor, or from inside dlsym, so neither a dynamic initializer nor a guarded static will do.
template <class Function>
class Next {
 public:
  // Name the `version` of a function that has several, since an older dlsym gives the oldest.
  explicit constexpr Next(const char* name, const char* version = nullptr)
      : name_(name), version_(version) {}

  [[nodiscard]] bool found() const { return found_ != nullptr; }

  Function* get() {
    if (!found_) [[unlikely]]
      find();
    return found_;
  }

 private:
  [[gnu::noinline]] void find() {
    void* versioned = version_ ? dlvsym(RTLD_NEXT, name_, version_) : nullptr;
    found_ = reinterpret_cast<Function*>(versioned ? versioned : next_definition(name_));
  }

  const char* name_;
  const char* version_;
  os::Relaxed<Function*> found_;
};

template <class... Functions>
void find_all(Next<Functions>&... functions) {
  (functions.get(), ...);
}

}  // namespace hv::shim
