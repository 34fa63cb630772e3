// Only a polled completion frees slots of the send queue, and unsignaled requests have none.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  for (int i = 1; i <= 100; ++i) {
    const bool signaled = fixed && i % kDepth == 0;
    struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, 8);
    wr->send_flags = signaled ? IBV_SEND_SIGNALED : 0;
    if (post(wr) != 0) return;
    if (signaled) completion();
  }
  post(request(IBV_WR_RDMA_WRITE, 8));
  completion();
}
