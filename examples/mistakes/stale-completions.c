// Some devices leave a destroyed QP's completions in its CQ, where their wr_ids may point to
// requests that the program has freed.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  receive(8);
  receive(8);
  move_qp(IBV_QPS_ERR);
  if (fixed) completion(), completion();
  ibv_destroy_qp(qp);
  struct ibv_wc wc;
  ibv_poll_cq(cq, 1, &wc);
}
