// Marks a thread that may hold the library's locks. The shim's wrappers of free and munmap, which
// libc and the program's callbacks may call from there, then wait for no grace period.
#pragma once

#include <utility>

// The linker's bounds of this library's code.
extern "C" [[gnu::visibility("hidden")]] const char __ehdr_start[], __etext[];

namespace hv::os {

// True for an address in this library's code. The data path holds locks without InLibrary, so
// wrappers know its calls by their return address.
inline bool is_ours(const void* address) { return address >= __ehdr_start && address < __etext; }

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

// True in a signal's handler that has interrupted the library. The data path sets no mark, so this
// unwinds the stack, which takes microseconds.
bool has_interrupted_library();

}  // namespace hv::os
