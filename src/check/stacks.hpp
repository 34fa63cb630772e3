// Captures the program's call stacks, and gives each distinct one a small number.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "os/spin_lock.hpp"

namespace hv::check {

// A loaded ELF file and its load bias. The main program's name is empty.
struct Module {
  std::string name;
  uintptr_t base;
};
std::optional<Module> module_at(uintptr_t address);

// A stack's number within one process. 0 means that the stack is unknown.
using Site = uint16_t;

// Thread-safe. `lock_` guards the tables, and is never held while the loader's lock is taken.
class Stacks {
 public:
  // The caller's stack. Unwinding takes microseconds, so a known stack is recognized by finding its
  // return addresses in the same places again.
  Site here();
  // Names a stack that a sanitizer has recorded.
  Site of(std::span<void* const> addresses);
  // The stack's frames, in the format of Detail::stack.
  std::string text(Site site);

 private:
  // A return address, and where on the stack it lies.
  struct Frame {
    const uintptr_t* slot;
    uintptr_t address;
  };
  struct Seen {
    std::vector<Frame> frames;
    Site site;
  };

  static std::vector<Frame> unwind(uintptr_t base);
  static bool still_there(const Seen& seen);
  Site name(const std::vector<Frame>& frames);

  os::SpinLock lock_;
  std::unordered_map<uintptr_t, std::vector<Seen>> seen_;  // By the frame address of here().
  std::map<std::vector<uintptr_t>, Site> sites_;
  std::deque<std::string> texts_{1};
};

}  // namespace hv::check
