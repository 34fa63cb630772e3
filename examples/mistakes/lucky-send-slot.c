// A reply shows that a message has arrived, but its slot is free only once its own completion is
// polled. This program is lucky in a plain run, and gets ENOMEM under --chaos.
#include "pair.h"

enum { kRounds = kDepth };

void server(void) {
  connect_qp();
  for (int i = 0; i < kRounds; ++i) receive(8);
  for (int i = 0; i < 2 * kRounds; ++i) {
    if (completion().opcode == IBV_WC_RECV) post(request(IBV_WR_SEND, 8));
  }
}

void client(void) {
  shape.cap.max_send_wr = 1;
  remake_qp();
  connect_qp();
  for (int i = 0; i < kRounds; ++i) {
    receive(8);
    EXPECT(post(request(IBV_WR_SEND, 8)) == 0);
    bool sent = false;
    bool answered = false;
    while (!answered || (fixed && !sent)) {
      *(completion().opcode == IBV_WC_RECV ? &answered : &sent) = true;
    }
  }
}
