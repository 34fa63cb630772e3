// Namespaces for one test. Enter them before the process has threads, and before making any peer.
#pragma once

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "support/failure.hpp"

namespace hv::test {

inline bool write_file(const char* path, const std::string& text) {
  return static_cast<bool>(std::ofstream(path) << text << std::flush);
}

// Becomes root of a user namespace first, if it must. False if the host allows neither.
inline bool enter_namespaces(int flags) {
  if (unshare(flags) == 0) return true;
  const std::string user = std::to_string(geteuid());
  const std::string group = std::to_string(getegid());
  return unshare(CLONE_NEWUSER | flags) == 0 && write_file("/proc/self/setgroups", "deny") &&
         write_file("/proc/self/uid_map", "0 " + user + " 1") &&
         write_file("/proc/self/gid_map", "0 " + group + " 1");
}

inline void bring_loopback_up() {
  ifreq loopback{};
  std::string_view("lo").copy(loopback.ifr_name, IFNAMSIZ);
  loopback.ifr_flags = IFF_UP;
  const int any = socket(AF_INET, SOCK_DGRAM, 0);
  require_zero(ioctl(any, SIOCSIFFLAGS, &loopback), "bringing loopback up");
  close(any);
}

// A network with only loopback, whose sysctls are the test's own.
inline bool enter_own_network() {
  if (!enter_namespaces(CLONE_NEWNET)) return false;
  bring_loopback_up();
  return true;
}

}  // namespace hv::test
