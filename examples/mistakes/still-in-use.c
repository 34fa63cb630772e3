// A CQ cannot be destroyed while a QP completes on it.
#include "pair.h"

void server(void) {}

void client(void) {
  if (fixed) ibv_destroy_qp(qp);
  ibv_destroy_cq(cq);
}
