// Records the instructions of a stretch of code in a child process, by single-stepping. Unlike a
// hardware counter this is exact, and works in a virtual machine.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace hv::test {

struct Trace {
  // In order of execution. Those in this program itself are left out, so the libraries' remain.
  std::vector<uintptr_t> addresses;
  size_t system_calls = 0;
};

// False where ptrace is refused. A test then exits with kSkipped.
bool may_trace();
constexpr int kSkipped = 77;

// In the child, once. False if it is refused.
bool let_parent_trace();

// In the child: these two enclose a stretch.
void begin_trace();
void end_trace();

// In the parent: waits for any child to begin a stretch, and steps through it. `at_end` runs while
// the child is still stopped at its end.
void trace_next(const std::function<void(Trace)>& at_end);

}  // namespace hv::test
