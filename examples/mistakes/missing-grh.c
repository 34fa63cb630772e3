// Code that was written for InfiniBand addresses its peer by LID. RoCE has only GIDs.
#include "pair.h"

void server(void) { connect_qp(); }

void client(void) {
  terms.ah_attr.is_global = fixed;
  connect_qp();
}
