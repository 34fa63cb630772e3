// What the device says of itself.
#pragma once

#include "base/limits.hpp"
#include "base/profile.hpp"

namespace hv::verbs {

__be64 node_guid();
ibv_device_attr device_attributes(const Profile& profile);

}  // namespace hv::verbs
