// In a region with relaxed ordering, a write may land before an earlier one, so a flag there says
// nothing of the data. This program is lucky in a plain run, and fails under --chaos.
#include <sched.h>

#include "pair.h"

enum { kRounds = 100, kData = 1024 };

void server(void) {
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                    (fixed ? 0 : IBV_ACCESS_RELAXED_ORDERING));
  connect_qp();
  for (int round = 1; round <= kRounds; ++round) {
    while (__atomic_load_n(&buffer[kData], __ATOMIC_ACQUIRE) != round) sched_yield();
    EXPECT(buffer[0] == round);
    meet();
  }
}

void client(void) {
  terms.timeout = fixed ? 18 : 14;  // To fail soon.
  connect_qp();
  for (int round = 1; round <= kRounds; ++round) {
    memset(buffer, round, kData + 1);
    post(request(IBV_WR_RDMA_WRITE, kData));
    struct ibv_send_wr* flag = request(IBV_WR_RDMA_WRITE, 1);
    flag->sg_list->addr += kData;
    flag->wr.rdma.remote_addr += kData;
    post(flag);
    EXPECT(completion().status == IBV_WC_SUCCESS && completion().status == IBV_WC_SUCCESS);
    meet();
  }
}
