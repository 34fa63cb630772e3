// A completion can arrive after the last poll and before the CQ is armed. This program is lucky
// in a plain run, and sleeps through its completion under --chaos.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  for (int i = 0; i < 4; ++i) {
    post(request(IBV_WR_RDMA_WRITE, 8));
    struct ibv_wc wc;
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
      ibv_req_notify_cq(cq, 0);
      if (fixed && ibv_poll_cq(cq, 1, &wc) == 1) break;
      EXPECT(await_event());
    }
  }
}
