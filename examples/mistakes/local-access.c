// An SGE takes the lkey. On some adapters the rkey has the same value, which hides the mix-up.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, 8);
  wr->sg_list->lkey = fixed ? mr->lkey : mr->rkey;
  post(wr);
  completion();
}
