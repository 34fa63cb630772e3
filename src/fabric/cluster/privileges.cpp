#include "fabric/cluster/privileges.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <fstream>

#include "fabric/cluster/directory.hpp"
#include "os/fd.hpp"
#include "os/format.hpp"
#include "os/process.hpp"

namespace hv::cluster {
namespace {

using CapabilitySets = std::array<__user_cap_data_struct, _LINUX_CAPABILITY_U32S_3>;

void transfer_capabilities(long call, CapabilitySets& sets) {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  require(syscall(call, &header, sets.data()), "changing capabilities");
}

// The kernel takes a map only in a single write.
ssize_t write_at_once(const std::string& path, const std::string& text) {
  const os::Fd file(open(path.c_str(), O_WRONLY | O_CLOEXEC));
  return file ? write(file.get(), text.data(), text.size()) : -1;
}

// Maps each id of this process's user namespace to itself.
std::string identity_map(const char* map_name) {
  std::ifstream ours(os::format("/proc/self/{}", map_name));
  std::string map;
  for (uint64_t first = 0, outside = 0, count = 0; ours >> first >> outside >> count;) {
    map += os::format("{0} {0} {1}\n", first, count);
  }
  return map;
}

}  // namespace

void map_ids(pid_t process) {
  const std::string folder = os::format("/proc/{}/", os::id_in_proc(process));
  // Root may map every id, and so keeps its access to other users' files. Anyone else may map only
  // their own, and a group only after giving up setgroups: user_namespaces(7).
  if (write_at_once(folder + "uid_map", identity_map("uid_map")) <= 0) {
    require(write_at_once(folder + "uid_map", os::format("{0} {0} 1", geteuid())),
            "mapping the user id");
  }
  if (write_at_once(folder + "gid_map", identity_map("gid_map")) <= 0) {
    require(write_at_once(folder + "setgroups", "deny"), "giving up setgroups");
    require(write_at_once(folder + "gid_map", os::format("{0} {0} 1", getegid())),
            "mapping the group id");
  }
}

void pass_on_capabilities() {
  // setns(2) needs the first two. Only ambient capabilities survive an ordinary user's execve.
  constexpr std::array kKept{CAP_SYS_ADMIN, CAP_SYS_CHROOT, CAP_NET_ADMIN, CAP_NET_RAW};
  CapabilitySets sets{};
  transfer_capabilities(SYS_capget, sets);
  for (const int kept : kKept) sets.at(CAP_TO_INDEX(kept)).inheritable |= CAP_TO_MASK(kept);
  transfer_capabilities(SYS_capset, sets);
  for (const unsigned long kept : kKept) {
    require(prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, kept, 0UL, 0UL), "raising a capability");
  }
}

void drop_capabilities() {
  // Root's programs may change their user, and init must still be able to signal them.
  if (geteuid() == 0) return;
  CapabilitySets none{};
  transfer_capabilities(SYS_capset, none);
}

}  // namespace hv::cluster
