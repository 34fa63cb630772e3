// The server's region has 4000 bytes.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  register_buffer(4096, IBV_ACCESS_LOCAL_WRITE);
  connect_qp();
  post(request(IBV_WR_RDMA_WRITE, fixed ? 4000 : 4096));
  completion();
}
