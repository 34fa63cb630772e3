#include "verbs/device_attributes.hpp"

#include <endian.h>
#include <unistd.h>

#include <climits>
#include <string_view>

#include "mr/keys.hpp"
#include "os/mapping.hpp"

namespace hv::verbs {

__be64 node_guid() {
  // A locally administered EUI-64, the same for all processes of a host.
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return htobe64(uint64_t{0x02} << 56 | std::hash<std::string_view>{}(name.data()) >> 8);
}

ibv_device_attr device_attributes(const Profile& profile) {
  const auto max_wr = static_cast<int>(profile.max_qp_wr);
  const auto max_sge = static_cast<int>(profile.max_sge);
  const auto max_rd_atom = static_cast<int>(profile.max_qp_rd_atom);
  return {
      .fw_ver = HOSTVERBS_VERSION,
      .node_guid = node_guid(),
      .sys_image_guid = node_guid(),
      .max_mr_size = kMaxRegionSize,
      .page_size_cap = ~(os::page_size() - 1),
      .vendor_id = kVendorId,
      .max_qp = kMaxQp,
      .max_qp_wr = max_wr,
      .device_cap_flags = IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_PORT_ACTIVE_EVENT |
                          IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN |
                          IBV_DEVICE_SRQ_RESIZE | IBV_DEVICE_MEM_MGT_EXTENSIONS |
                          IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B |
                          (profile.has_xrc() ? unsigned{IBV_DEVICE_XRC} : 0),
      .max_sge = max_sge,
      .max_sge_rd = max_sge,
      .max_cq = kMaxCq,
      .max_cqe = static_cast<int>(profile.max_cqe),
      .max_mr = mr::kMaxRegions,
      .max_pd = kMaxPd,
      .max_qp_rd_atom = max_rd_atom,
      .max_res_rd_atom = max_rd_atom * int{kMaxQp},
      .max_qp_init_rd_atom = max_rd_atom,
      // Atomics are global too, but UCX uses them only if this is exactly IBV_ATOMIC_HCA.
      .atomic_cap = profile.atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
      .max_mw = mr::kMaxRegions,
      .max_mcast_grp = kMaxAttachments,
      .max_mcast_qp_attach = kMaxAttachments,
      .max_total_mcast_qp_attach = kMaxAttachments,
      .max_ah = kMaxAh,
      .max_srq = kMaxSrq,
      .max_srq_wr = max_wr,
      .max_srq_sge = max_sge,
      .max_pkeys = 1,
      .phys_port_cnt = 1,
  };
}

}  // namespace hv::verbs
