// ibv_destroy_cq waits until every event that was fetched has been acknowledged. This hangs.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  ibv_req_notify_cq(cq, 0);
  post(request(IBV_WR_RDMA_WRITE, 8));
  EXPECT(await_event());
  if (fixed) ibv_ack_cq_events(cq, 1);
  completion();
  ibv_destroy_qp(qp);
  ibv_destroy_cq(cq);
}
