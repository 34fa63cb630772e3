// Each step of a QP needs certain attributes, even those whose value is 0.
#include "pair.h"

void server(void) {}

void client(void) {
  struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
  const int mask = IBV_QP_STATE | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  ibv_modify_qp(qp, &attr, fixed ? mask | IBV_QP_PKEY_INDEX : mask);
}
