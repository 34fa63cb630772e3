// The reply to a send may complete before the send does. This program is lucky in a plain run.
// Under --chaos it fails, and the summary says what chaos did.
#include "pair.h"

enum { kRounds = 50 };

void server(void) {
  connect_qp();
  receive(8);
  meet();
  for (int done = 0; done < 2 * kRounds; ++done) {
    if (completion().opcode != IBV_WC_RECV) continue;
    receive(8);
    post(request(IBV_WR_SEND, 8));
  }
}

void client(void) {
  connect_qp();
  meet();
  for (int i = 0; i < kRounds; ++i) {
    receive(8);
    post(request(IBV_WR_SEND, 8));
    const struct ibv_wc first = completion();
    EXPECT(fixed || first.opcode == IBV_WC_SEND);
    completion();
  }
}
