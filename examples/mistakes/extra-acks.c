// ibv_ack_cq_events counts events, and not completions. With libibverbs, ibv_destroy_cq then waits
// for ever for the two counts to agree.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  ibv_req_notify_cq(cq, 0);
  post(request(IBV_WR_RDMA_WRITE, 8));
  post(request(IBV_WR_RDMA_WRITE, 8));
  EXPECT(await_event());
  completion();
  completion();
  ibv_ack_cq_events(cq, fixed ? 1 : 2);
  ibv_destroy_qp(qp);
  ibv_destroy_cq(cq);
}
