// Both QPs need the same path_mtu. Short messages work without that, and longer ones fail.
#include "pair.h"

void server(void) {
  terms.path_mtu = IBV_MTU_1024;
  connect_qp();
}

void client(void) {
  terms.path_mtu = fixed ? IBV_MTU_1024 : IBV_MTU_512;
  connect_qp();
}
