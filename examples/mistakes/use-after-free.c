// free() does not end a registration. The device goes on writing there, into whatever the heap has
// put in the block's place.
#include <stdlib.h>

#include "pair.h"

void server(void) {
  buffer = malloc(kBufferBytes);
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  connect_qp();
  if (!fixed) free(buffer);
  meet();
  meet();
  if (fixed) free(buffer);
}

void client(void) {
  connect_qp();
  meet();
  post(request(IBV_WR_RDMA_WRITE, 4000));
  completion();
  meet();
}
