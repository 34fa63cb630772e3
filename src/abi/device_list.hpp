// The ibv_device structs that ibv_get_device_list hands out.
#pragma once

#include <infiniband/verbs.h>

namespace hv::abi {

// True if the pointer came from ibv_get_device_list.
bool is_listed(const ibv_device* device);

}  // namespace hv::abi
