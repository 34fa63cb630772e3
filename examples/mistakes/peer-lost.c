// The server destroys its QP while the client still uses it.
#include "pair.h"

void server(void) {
  connect_qp();
  meet();
  if (fixed) meet();
  ibv_destroy_qp(qp);
  if (!fixed) meet();
}

void client(void) {
  terms.timeout = fixed ? 18 : 15;  // To fail soon.
  connect_qp();
  post(request(IBV_WR_RDMA_WRITE, 8));
  completion();
  meet();
  if (!fixed) meet();
  post(request(IBV_WR_RDMA_WRITE, 8));
  completion();
  if (fixed) meet();
}
