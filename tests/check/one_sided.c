// `one_sided private|shared` writes, reads and adds to its server's memory of that kind, prints the
// server's process id, and hangs. `one_sided flood` makes 50,000 writes, numbered from 1, and ends.
#include <stdio.h>
#include <sys/mman.h>

#include "pair.h"

static void complete(enum ibv_wr_opcode opcode, uint32_t length) {
  struct ibv_send_wr* wr = request(opcode, length);
  if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) wr->wr.atomic.rkey = peer.rkey;
  EXPECT(post(wr) == 0 && completion().status == IBV_WC_SUCCESS);
}

static bool floods(void) { return strcmp(argument, "flood") == 0; }

void server(void) {
  if (strcmp(argument, "private") != 0) {
    buffer = mmap(NULL, kBufferBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    register_buffer(4000, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                              IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC);
  }
  connect_qp();
  meet();
  if (floods()) return;
  printf("%d\n", getpid());
  fflush(stdout);
  pause();
}

void client(void) {
  connect_qp();
  if (floods()) {
    for (int i = 0; i < 50000; ++i) complete(IBV_WR_RDMA_WRITE, 8);
    meet();
    return;
  }
  for (int i = 0; i < 100; ++i) {
    complete(IBV_WR_RDMA_WRITE, 3000);
    complete(IBV_WR_RDMA_READ, 2000);
    complete(IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
  }
  meet();
  pause();
}
