// A QP's rq_psn must be its peer's sq_psn.
#include "pair.h"

void server(void) {
  swap_cards();
  terms.rq_psn = fixed ? peer.psn : 0;
  connect_qp();
}

void client(void) {
  if (!fixed) terms.timeout = 10;  // To fail soon.
  connect_qp();
  post(request(IBV_WR_RDMA_WRITE, 8));
  completion();
}
