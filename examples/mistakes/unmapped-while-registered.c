// A region is its pages, not its addresses. free() may unmap them, as this program does itself.
#include <sys/mman.h>

#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE);
  if (fixed) ibv_dereg_mr(mr);
  munmap(buffer, kBufferBytes);
  if (fixed) {
    buffer = mmap(NULL, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mr = ibv_reg_mr(pd, buffer, kBufferBytes, (int)IBV_ACCESS_LOCAL_WRITE);
  }
  receive(8);
}
