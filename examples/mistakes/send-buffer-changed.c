// An adapter reads a buffer at some time between the post and the completion. This program is
// lucky in a plain run, and fails under --chaos.
#include "pair.h"

void server(void) {
  connect_qp();
  meet();
  EXPECT(buffer[0] == 'a');
}

void client(void) {
  connect_qp();
  buffer[0] = 'a';
  post(request(IBV_WR_RDMA_WRITE, 1));
  if (fixed) completion();
  buffer[0] = 'b';
  if (!fixed) completion();
  meet();
}
