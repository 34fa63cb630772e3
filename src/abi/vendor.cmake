# Exports the stand-ins of vendor.cpp under the names of rdma-core's private interface, in each
# version from 25 to 99, and of its obsolete one. Writes vendor_aliases.inc, and libibverbs.map with
# the private versions added.

set(fail
  advise_mr alloc_dm alloc_dmah alloc_mw alloc_pd attach_mcast close_xrcd create_ah create_comp_cntr
  create_counters create_cq create_cq_ex create_cq_ex2 create_flow create_flow_action_esp create_qp
  create_qp_ex create_qp_ex2 create_rwq_ind_table create_srq create_srq_ex create_wq dealloc_mw
  dealloc_pd dereg_mr destroy_ah destroy_comp_cntr destroy_counters destroy_cq destroy_flow
  destroy_flow_action destroy_qp destroy_rwq_ind_table destroy_srq destroy_wq detach_mcast
  export_dmabuf_fd free_dm free_dmah get_context inc_comp_cntr inc_err_comp_cntr modify_cq
  modify_flow_action_esp modify_qp modify_qp_ex modify_srq modify_wq open_qp open_xrcd poll_cq
  post_recv post_send post_srq_recv qp_attach_comp_cntr query_comp_cntr_caps query_context
  query_device query_device_any query_device_ex query_mr query_port query_port_speed query_qp
  query_srq read_comp_cntr read_counters read_err_comp_cntr reg_dm_mr reg_dmabuf_mr reg_mr reg_mr_ex
  req_notify_cq rereg_mr resize_cq set_comp_cntr set_err_comp_cntr)
list(TRANSFORM fail PREPEND ibv_cmd_)
list(APPEND fail __ioctl_final_num_attrs execute_ioctl)
set(null _verbs_init_and_alloc_context ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
         ibv_get_fw_ver ibv_read_ibdev_sysfs_file ibv_wr_opcode_str verbs_open_device)
set(ignore __verbs_log ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free verbs_init_cq
           verbs_register_driver_%version% verbs_set_ops verbs_uninit_context)
set(gid_type ibv_query_gid_type)
set(flag verbs_allow_disassociate_destroy)

# Appends the assembly that exports hv_vendor_KIND as NAME@IBVERBS_VERSION.
macro(add_alias lines kind name version)
  set(alias hv_vendor_${version}_${name})
  string(APPEND ${lines} "\".globl ${alias}; .set ${alias}, hv_vendor_${kind}; "
                         ".symver ${alias}, ${name}@IBVERBS_${version}\\n\"\n")
endmacro()

set(one_version "")
foreach(kind fail null ignore gid_type flag)
  foreach(name IN LISTS ${kind})
    add_alias(one_version ${kind} ${name} PRIVATE_%version%)
  endforeach()
endforeach()

# The interface of libibverbs 1.0, whose structs differ. A program built for it loads and
# finds no device, so it never gets as far as the other calls.
set(obsolete
  ack_async_event ack_cq_events alloc_pd attach_mcast close_device create_ah create_cq create_qp
  create_srq dealloc_pd dereg_mr destroy_ah destroy_cq destroy_qp destroy_srq detach_mcast
  free_device_list get_async_event get_cq_event get_device_guid get_device_list get_device_name
  modify_qp modify_srq open_device query_device query_gid query_pkey query_port query_qp query_srq
  reg_mr resize_cq)
set(aliases "")
foreach(name IN LISTS obsolete)
  add_alias(aliases null ibv_${name} 1.0)
endforeach()
add_alias(aliases ignore ibv_register_driver 1.1)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS libibverbs.map)
file(READ libibverbs.map versions)
foreach(version RANGE 25 99)
  string(APPEND versions "IBVERBS_PRIVATE_${version} {};\n")
  string(REPLACE %version% ${version} lines "${one_version}")
  string(APPEND aliases "${lines}")
endforeach()
file(CONFIGURE OUTPUT vendor_aliases.inc CONTENT "@aliases@" @ONLY)
file(CONFIGURE OUTPUT libibverbs.map CONTENT "@versions@" @ONLY)
