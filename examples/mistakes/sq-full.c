// A request keeps its slot until its completion is polled, even if it is done.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  int unpolled = 0;
  for (int i = 0; i < 100; ++i) {
    if (fixed && unpolled == kDepth) completion(), --unpolled;
    if (post(request(IBV_WR_RDMA_WRITE, 8)) == 0) ++unpolled;
  }
  while (unpolled-- > 0) completion();
}
