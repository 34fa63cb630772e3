// Verbs for features that the device lacks. Programs bind their symbols at load time, so each verb
// must exist, and fail.
#include "abi/entry.hpp"

namespace hv::abi {

// The asm label avoids a clash with <infiniband/verbs.h>, whose declarations of these verbs differ
// between versions.
#define HV_LACKS(verb, result)                  \
  HV_EXPORT intptr_t lacks_##verb() asm(#verb); \
  intptr_t lacks_##verb() { return unsupported(#verb), (result); }

// These verbs return an errno.
HV_LACKS(ibv_query_ece, EOPNOTSUPP)
HV_LACKS(ibv_set_ece, EOPNOTSUPP)
HV_LACKS(ibv_query_port_speed, EOPNOTSUPP)
HV_LACKS(ibv_dealloc_dmah, EOPNOTSUPP)
HV_LACKS(_ibv_query_comp_cntr_caps, EOPNOTSUPP)
HV_LACKS(ibv_destroy_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_inc_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_inc_err_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_qp_attach_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_read_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_read_err_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_set_comp_cntr, EOPNOTSUPP)
HV_LACKS(ibv_set_err_comp_cntr, EOPNOTSUPP)

// These verbs return a negative number.
HV_LACKS(ibv_resolve_eth_l2_from_gid, -EOPNOTSUPP)
HV_LACKS(ibv_dm_export_dmabuf_fd, -1)
HV_LACKS(ibv_export_buf_dmabuf_fd, -1)

// These verbs return a pointer, or nothing.
HV_LACKS(ibv_import_device, 0)
HV_LACKS(ibv_import_pd, 0)
HV_LACKS(ibv_import_mr, 0)
HV_LACKS(ibv_import_dm, 0)
HV_LACKS(ibv_unimport_pd, 0)
HV_LACKS(ibv_unimport_mr, 0)
HV_LACKS(ibv_unimport_dm, 0)
HV_LACKS(ibv_reg_dmabuf_mr, 0)
HV_LACKS(ibv_reg_mr_ex, 0)
HV_LACKS(ibv_alloc_dmah, 0)
HV_LACKS(ibv_create_comp_cntr, 0)

}  // namespace hv::abi
