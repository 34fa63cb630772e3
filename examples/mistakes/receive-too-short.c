// A message must fit into the next receive.
#include "pair.h"

void server(void) {
  connect_qp();
  receive(fixed ? 100 : 64);
  meet();
  completion();
}

void client(void) {
  connect_qp();
  meet();
  post(request(IBV_WR_SEND, 100));
  completion();
}
