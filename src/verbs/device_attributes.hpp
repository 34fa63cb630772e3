// What ibv_query_device reports.
#pragma once

#include "base/devices.hpp"

namespace hv::verbs {

ibv_device_attr device_attributes(const DeviceInfo& device, const Profile& profile);

}  // namespace hv::verbs
