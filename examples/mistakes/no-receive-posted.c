// A send needs a receive that is already posted, unless the sender may retry.
#include "pair.h"

void server(void) {
  connect_qp();
  if (fixed) receive(64);
  meet();
}

void client(void) {
  terms.rnr_retry = 0;
  connect_qp();
  meet();
  post(request(IBV_WR_SEND, 64));
  completion();
}
