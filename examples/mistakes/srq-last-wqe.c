// Receives that a QP has taken from an SRQ are lost if it is destroyed before they are polled.
#include "pair.h"

void server(void) {
  shape.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {kDepth, 1}});
  remake_qp();
  receive(8);
  connect_qp();
  meet();
  if (fixed) {
    move_qp(IBV_QPS_ERR);
    struct ibv_async_event event;
    do {
      EXPECT(ibv_get_async_event(context, &event) == 0);
      ibv_ack_async_event(&event);
    } while (event.event_type != IBV_EVENT_QP_LAST_WQE_REACHED);
    completion();
  }
  ibv_destroy_qp(qp);
}

void client(void) {
  connect_qp();
  post(request(IBV_WR_SEND, 8));
  completion();
  meet();
}
