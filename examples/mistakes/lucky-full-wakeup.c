// An event does not promise a completion, even if the CQ is armed again before it is polled. This
// program is lucky in a plain run, and fails under --chaos.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  ibv_req_notify_cq(cq, 0);
  for (int i = 0; i < 200; ++i) {
    post(request(IBV_WR_RDMA_WRITE, 8));
    for (int found = 0; found == 0;) {
      EXPECT(await_event());
      ibv_ack_cq_events(cq, 1);
      ibv_req_notify_cq(cq, 0);
      struct ibv_wc wc;
      found = ibv_poll_cq(cq, 1, &wc);
      EXPECT(fixed || found == 1);
    }
  }
}
