// libc's calls that make a file durable. A simulated power loss must know what they have covered.
#include <sys/mman.h>
#include <unistd.h>

#include "check/calls.hpp"
#include "shim/next.hpp"

#pragma GCC visibility push(default)

extern "C" int msync(void* address, size_t length, int flags) {
  static constinit hv::shim::Next<int(void*, size_t, int)> next("msync");
  const auto first = reinterpret_cast<uintptr_t>(address);
  return hv::check::sync_pages({first, first + (flags & MS_SYNC ? length : 0)},
                               [&] { return next.get()(address, length, flags); });
}

extern "C" int fsync(int fd) {
  static constinit hv::shim::Next<int(int)> next("fsync");
  return hv::check::sync_file(fd, [&] { return next.get()(fd); });
}

extern "C" int fdatasync(int fd) {
  static constinit hv::shim::Next<int(int)> next("fdatasync");
  return hv::check::sync_file(fd, [&] { return next.get()(fd); });
}

#pragma GCC visibility pop
