// A QP must not have more reads and atomics in flight than its peer's max_dest_rd_atomic.
#include "pair.h"

enum { kReads = 4 };

void server(void) {
  terms.max_dest_rd_atomic = fixed ? kReads : 2;
  connect_qp();
}

void client(void) {
  terms.max_rd_atomic = kReads;
  connect_qp();
  for (int i = 0; i < kReads; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_RDMA_READ, 8);
    wr->sg_list->addr += 8 * i;
    post(wr);
  }
  for (int i = 0; i < kReads; ++i) completion();
}
