// The receiving end of XRC.
#pragma once

#include <fcntl.h>

#include "support/endpoint.hpp"

namespace hv::test {

inline ibv_xrcd* open_domain(ibv_context* context, int fd, int flags = O_CREAT) {
  ibv_xrcd_init_attr attr{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, flags};
  return ibv_open_xrcd(context, &attr);
}

// Gives the endpoint an XRC SRQ, and makes its QP a receiving one. Returns the SRQ's number.
inline uint32_t enter_domain(Endpoint& e, int fd) {
  e.xrcd = own(open_domain(e.context, fd), "ibv_open_xrcd");
  ibv_srq_init_attr_ex queue{.attr = {.max_wr = 4, .max_sge = kSges},
                             .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                          IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                             .srq_type = IBV_SRQT_XRC,
                             .pd = e.pd,
                             .xrcd = e.xrcd,
                             .cq = e.cq};
  e.srq = own(ibv_create_srq_ex(e.context, &queue), "ibv_create_srq_ex");
  ibv_qp_init_attr_ex target{
      .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = e.xrcd};
  e.links[0].qp = own(ibv_create_qp_ex(e.context, &target), "ibv_create_qp_ex");
  uint32_t number = 0;
  require_zero(ibv_get_srq_num(e.srq, &number), "ibv_get_srq_num");
  return number;
}

}  // namespace hv::test
