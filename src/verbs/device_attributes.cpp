#include "verbs/device_attributes.hpp"

#include "mr/keys.hpp"
#include "os/mapping.hpp"

namespace hv::verbs {

ibv_device_attr device_attributes(const DeviceInfo& device, const Profile& profile) {
  const auto max_wr = static_cast<int>(profile.max_qp_wr);
  const auto max_sge = static_cast<int>(profile.max_sge);
  const auto max_rd_atom = static_cast<int>(profile.max_qp_rd_atom);
  return {
      .fw_ver = HOSTVERBS_VERSION,
      .node_guid = device.guid,
      .sys_image_guid = device.guid,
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
      // Atomics would qualify as IBV_ATOMIC_GLOB, but UCX uses them only with IBV_ATOMIC_HCA.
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
