// Where in the program a call was made.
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

// A loaded file. The program's own has no name.
struct Module {
  std::string name;
  uintptr_t base;
};
std::optional<Module> module_at(uintptr_t address);

// Names a stack within one process. 0 is an unknown one.
using Site = uint16_t;

class Stacks {
 public:
  // Unwinding takes microseconds, so a stack that has been seen is recognised without it.
  Site here();
  // Names a stack that a sanitizer has recorded.
  Site of(std::span<void* const> addresses);
  // As in Detail::stack.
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
  std::unordered_map<uintptr_t, std::vector<Seen>> seen_;  // By the stack pointer.
  std::map<std::vector<uintptr_t>, Site> sites_;
  std::deque<std::string> texts_{1};
};

}  // namespace hv::check
