// Where ibv_fork_init takes effect, a child lacks each page of a region, and with it all else that
// lies in those pages. It crashes when it touches such a heap block.
#include <stdlib.h>
#include <sys/wait.h>

#include "pair.h"

void server(void) {}

void client(void) {
  EXPECT(ibv_fork_init() == 0);
  const size_t page = (size_t)getpagesize();
  const size_t size = fixed ? page : 100;
  void* block = fixed ? aligned_alloc(page, size) : malloc(size);
  struct ibv_mr* region = ibv_reg_mr(pd, block, size, (int)IBV_ACCESS_LOCAL_WRITE);
  EXPECT(region != NULL);
  const pid_t child = fork();
  if (child == 0) _exit(0);
  waitpid(child, NULL, 0);
  ibv_dereg_mr(region);
  free(block);
}
