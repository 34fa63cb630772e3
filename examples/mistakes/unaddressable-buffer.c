// The device checks a request against its region, and knows nothing of heap blocks. Build this with
// -fsanitize=address, or run it under valgrind, and the checker asks that tool.
#include <stdlib.h>

#include "pair.h"

enum { kMessageBytes = 104 };

void server(void) {
  buffer = malloc(fixed ? kMessageBytes : 100);
  register_buffer(kMessageBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  connect_qp();
  meet();
}

void client(void) {
  connect_qp();
  post(request(IBV_WR_RDMA_WRITE, kMessageBytes));
  completion();
  meet();
}
