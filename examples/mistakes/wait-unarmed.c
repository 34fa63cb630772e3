// A CQ raises an event only after ibv_req_notify_cq. This hangs.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  if (fixed) ibv_req_notify_cq(cq, 0);
  post(request(IBV_WR_RDMA_WRITE, 8));
  void* cookie = NULL;
  ibv_get_cq_event(channel, &cq, &cookie);
  completion();
}
