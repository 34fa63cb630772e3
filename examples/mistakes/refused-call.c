// Every device has limits, and ibv_query_device tells most of them.
#include "pair.h"

void server(void) {}

void client(void) {
  struct ibv_device_attr device;
  ibv_query_device(context, &device);
  shape.cap.max_send_sge = fixed ? device.max_sge : 1000;
  struct ibv_qp* wide = ibv_create_qp(pd, &shape);
  if (wide) ibv_destroy_qp(wide);
}
