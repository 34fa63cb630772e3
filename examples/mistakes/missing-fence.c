// A write may overtake an earlier read, and then the read sees its bytes. This program is lucky
// in a plain run, and fails under --chaos.
#include "pair.h"

void server(void) {
  buffer[0] = 'a';
  connect_qp();
}

void client(void) {
  connect_qp();
  buffer[1] = 'b';
  post(request(IBV_WR_RDMA_READ, 1));
  struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, 1);
  wr->sg_list->addr += 1;
  if (fixed) wr->send_flags |= IBV_SEND_FENCE;
  post(wr);
  completion();
  completion();
  EXPECT(buffer[0] == 'a');
}
