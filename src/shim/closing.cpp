// The wrappers of the calls that close descriptors. The background thread must have stopped before
// the program gets their numbers again. Each goes on by a tail call, as memory.hpp explains.
#include <unistd.h>

#include <climits>

#include "shim/leaving.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

constinit Next<int(int)> next_close("close");
constinit Next<int(unsigned, unsigned, int) noexcept> next_close_range("close_range");
constinit Next<void(int) noexcept> next_closefrom("closefrom");

// Looks the functions up at load time. Later, dlsym could run in a signal handler, or in a child
// whose parent held the loader's lock.
[[gnu::constructor]] void find_next_closing_functions() {
  next_close.get(), next_close_range.get(), next_closefrom.get();
}

[[gnu::always_inline]] inline void closing(long first, long last) {
  if (const int ours = first_descriptor; ours >= 0 && first <= ours && ours <= last) [[unlikely]]
    before_closing_all();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" int close(int fd) {
  closing(fd, fd);
  return next_close.get()(fd);
}

// With any flag, close_range leaves the descriptors open for the other threads, and so for ours.
extern "C" int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (flags == 0) closing(first, last);
  return next_close_range.get()(first, last, flags);
}

extern "C" void closefrom(int first) noexcept {
  closing(first, INT_MAX);
  next_closefrom.get()(first);
}

#pragma GCC visibility pop

}  // namespace hv::shim
