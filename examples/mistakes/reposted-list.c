// When a post fails, the requests before bad_wr are in the queue. A retry from the list's head runs
// them twice.
#include "pair.h"

enum { kWrites = kDepth + 4 };

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  struct ibv_send_wr list[kWrites];
  for (int i = 0; i < kWrites; ++i) {
    list[i] = *request(IBV_WR_RDMA_WRITE, 8);
    list[i].next = i + 1 < kWrites ? &list[i + 1] : NULL;
  }
  struct ibv_send_wr* bad = NULL;
  EXPECT(ibv_post_send(qp, list, &bad) == ENOMEM);
  for (int i = 0; i < kDepth; ++i) completion();
  ibv_post_send(qp, fixed ? bad : list, &bad);
  completion();
}
