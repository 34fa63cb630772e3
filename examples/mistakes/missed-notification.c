// Completions that are in a CQ when it is armed raise no event. This hangs.
#include "pair.h"

void server(void) {
  connect_qp();
  meet();
  post(request(IBV_WR_SEND, 8));
  completion();
  meet();
}

void client(void) {
  connect_qp();
  receive(8);
  meet();
  meet();
  ibv_req_notify_cq(cq, 0);
  struct ibv_wc wc;
  void* cookie = NULL;
  if (!fixed || ibv_poll_cq(cq, 1, &wc) == 0) ibv_get_cq_event(channel, &cq, &cookie);
}
