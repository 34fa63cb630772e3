# librdmacm's symbols, by version and by where they are defined. Writes rdmacm_entries.inc for
# rdmacm.cpp, and librdmacm.map.

set(forward_1.0
  accept ack_cm_event bind_addr connect create_ep create_event_channel create_id create_qp
  create_qp_ex create_srq create_srq_ex destroy_ep destroy_event_channel destroy_id destroy_qp
  destroy_srq disconnect free_devices get_cm_event get_devices get_request join_multicast
  leave_multicast listen migrate_id notify reject resolve_addr resolve_route set_option)
set(here_1.0 rdma_event_str rdma_freeaddrinfo rdma_get_dst_port rdma_get_src_port rdma_getaddrinfo
             rpoll rselect)
set(lacks_1.0
  raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite
  rlisten rread rreadv rrecv rrecvfrom rrecvmsg rsend rsendmsg rsendto rsetsockopt rshutdown rsocket
  rwrite rwritev)
set(forward_1.1 join_multicast_ex)
set(forward_1.2 establish init_qp_attr)
set(forward_1.3 get_remote_ece reject_ece set_local_ece)
set(forward_1.4 write_cm_event)
set(lacks_1.4 rdma_query_addrinfo rdma_resolve_addrinfo)
set(lacks_1.5 repoll_create repoll_ctl repoll_wait)

set(entries "")
set(versions "")
foreach(version 1.0 1.1 1.2 1.3 1.4 1.5)
  list(TRANSFORM forward_${version} PREPEND rdma_)
  foreach(name IN LISTS forward_${version})
    string(APPEND entries "HV_FORWARD(${name})\n")
  endforeach()
  foreach(name IN LISTS lacks_${version})
    string(APPEND entries "HV_LACKS(${name})\n")
  endforeach()
  set(names ${forward_${version}} ${here_${version}} ${lacks_${version}})
  string(APPEND versions "RDMACM_${version} { global: ${names}; local: _Z*; };\n")
endforeach()
file(CONFIGURE OUTPUT rdmacm_entries.inc CONTENT "@entries@" @ONLY)
file(CONFIGURE OUTPUT librdmacm.map CONTENT "@versions@" @ONLY)
