// The files in /sys and /dev that a kernel would have for our devices. Their layout and formats
// are those of Linux's drivers/infiniband/core/sysfs.c.
#pragma once

#include "base/devices.hpp"
#include "fabric/sysfs/node.hpp"

namespace hv::sysfs {

// False if a path, absolute or not, cannot enter the tree. It is safe in a signal handler.
bool may_enter_tree(std::string_view path);

// The root folder. The devices need not be open, as they are not in `ls`.
Node make_tree(const Settings& settings, const Profile& profile);

}  // namespace hv::sysfs
