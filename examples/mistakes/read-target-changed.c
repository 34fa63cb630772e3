// The target of an RDMA READ is the device's until the completion. A program that gives the read up
// and reuses the buffer has its new data overwritten, sooner or later.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  for (int attempt = 0; attempt < 4; ++attempt) {
    post(request(IBV_WR_RDMA_READ, 64));
    if (fixed) completion();
    buffer[0] = 'a';
    if (!fixed) completion();
  }
}
