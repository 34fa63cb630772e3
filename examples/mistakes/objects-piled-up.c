// Each attempt to connect registers a buffer, and none of those that fail deregisters it. An
// adapter runs out of regions, or of locked memory, only after days.
#include "pair.h"

void server(void) {}

void client(void) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    struct ibv_mr* region = ibv_reg_mr(pd, buffer, 64, (int)IBV_ACCESS_LOCAL_WRITE);
    EXPECT(region != NULL);
    if (fixed) ibv_dereg_mr(region);
  }
}
