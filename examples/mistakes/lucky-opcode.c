// In a failed completion only wr_id, status, qp_num and vendor_err mean anything. This program is
// lucky in a plain run, and miscounts its flushed receives under --chaos.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  connect_qp();
  receive(8);
  move_qp(IBV_QPS_ERR);
  const struct ibv_wc wc = completion();
  const bool is_receive = fixed ? wc.wr_id == 0 : wc.opcode & IBV_WC_RECV;
  EXPECT(is_receive);
}
