// A QP takes send requests only once it is in RTS.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  if (fixed) connect_qp();
  if (post(request(IBV_WR_RDMA_WRITE, 8)) == 0) completion();
  if (!fixed) connect_qp();
}
