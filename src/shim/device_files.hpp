// Puts the devices' tree (fabric/sysfs/tree.hpp) behind paths and descriptors, for the wrappers of
// libc in paths.cpp and folders.cpp.
//
// Nothing is kept on disk or in the process. An open attribute is a memfd, and an open folder is a
// real folder that has been deleted again. The name of either spells its path in the tree, and
// /proc shows that name. So a descriptor or a working folder keeps its place through dup, fork and
// exec.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>

#include "fabric/sysfs/node.hpp"

namespace hv::shim {

// Where a path leads from `folder`, which is a descriptor or AT_FDCWD. Nothing if the kernel's own
// answer is right, and it is then safe in a signal handler. It keeps errno.
std::optional<sysfs::Resolved> find_device_file(int folder, const char* path,
                                                bool follow = true) noexcept;

// The node of a descriptor, or of the working folder, if that is one of ours or a kernel folder to
// which we add entries. It keeps errno.
std::optional<sysfs::Resolved> find_open_device_file(int fd) noexcept;
// False while the process cannot have such a descriptor or working folder of ours.
bool may_have_device_files() noexcept;
// False until the process has named a kernel folder to which we add entries. While both are false
// no wrapper looks at /proc, which a sandbox may forbid.
bool may_have_parent_folder() noexcept;

// These three are for a path that is_ours(). As their system calls, they give -1 and set errno.
int open_device_file(const sysfs::Resolved& found, int flags) noexcept;
int check_access(const sysfs::Resolved& found, int mode) noexcept;
struct stat status_of(const sysfs::Resolved& found) noexcept;

ino_t inode_of(std::string_view path);
mode_t mode_of(sysfs::Node::Kind kind);

// Finishes a call whose path find_device_file() has found. `ours()` answers for one of our nodes,
// and `kernel(path)` for a path that leaves the tree again, as /sys/class/infiniband/../net does.
template <class Result, class Ours, class Kernel>
Result answer(const sysfs::Resolved& found, Result failure, Ours ours, Kernel kernel) {
  if (found.error != 0) return errno = found.error, failure;
  return found.is_ours() ? ours() : kernel(found.path.c_str());
}

}  // namespace hv::shim
