// A CQ must have room for every completion that its queues can have outstanding.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  shape.send_cq = cq = ibv_create_cq(context, fixed ? kDepth : 1, NULL, NULL, 0);
  remake_qp();
  connect_qp();
  for (int i = 0; i < kDepth; ++i) post(request(IBV_WR_RDMA_WRITE, 8));
  if (fixed) {
    for (int i = 0; i < kDepth; ++i) completion();
  } else {
    struct ibv_async_event event;
    EXPECT(ibv_get_async_event(context, &event) == 0);
  }
}
