// What the device says of itself.
#pragma once

#include "device/limits.hpp"

namespace hv::device {

__be64 node_guid();
ibv_device_attr device_attributes(const Profile& profile);

}  // namespace hv::device
