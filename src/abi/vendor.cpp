// rdma-core's private interface. Programs link vendor libraries such as libmlx5, which import it
// under a version that changes with rdma-core. vendor.cmake exports these under every such version.
#include "abi/entry.hpp"

namespace hv::abi {

HV_EXPORT void hv_vendor_ignore() {}
HV_EXPORT int hv_vendor_fail() { return unsupported("a vendor's verb"); }
HV_EXPORT void* hv_vendor_null() { return hv_vendor_fail(), nullptr; }

// ibv_query_gid_type. It reports RoCE v2 as 1, and InfiniBand or RoCE v1 as 0.
HV_EXPORT int hv_vendor_gid_type(ibv_context* context, uint8_t port, unsigned index, int* type) {
  ibv_gid_entry entry{};
  const int error = ibv_query_gid_ex(context, port, index, &entry, 0);
  *type = entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? 1 : 0;
  return error == 0 || error == ENODATA ? 0 : -1;
}

extern "C" {
__attribute__((visibility("default"))) bool hv_vendor_flag;
}

}  // namespace hv::abi

asm(
#include "vendor_aliases.inc"
);
