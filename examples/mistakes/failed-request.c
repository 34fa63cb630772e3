// The target of an atomic must be aligned to 8 bytes.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  struct ibv_send_wr* wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
  wr->wr.atomic.remote_addr = peer.address + (fixed ? 8 : 4);
  wr->wr.atomic.compare_add = 1;
  wr->wr.atomic.rkey = peer.rkey;
  post(wr);
  completion();
}
