// The client connects before the server listens.
#include <rdma/rdma_cma.h>
#include <stdio.h>

#include "pair.h"

static struct rdma_cm_id* make_id(int flags, const char* port) {
  struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
  struct rdma_addrinfo* address = NULL;
  EXPECT(rdma_getaddrinfo("127.0.0.1", port, &hints, &address) == 0);
  struct ibv_qp_init_attr attr = {.cap = shape.cap, .qp_type = IBV_QPT_RC};
  struct rdma_cm_id* id = NULL;
  EXPECT(rdma_create_ep(&id, address, NULL, &attr) == 0);
  rdma_freeaddrinfo(address);
  return id;
}

static struct rdma_cm_id* listener;
static struct rdma_cm_id* id;
static char port[8];

void server(void) {
  listener = make_id(RAI_PASSIVE, "0");
  snprintf(port, sizeof port, "%d", ntohs(rdma_get_src_port(listener)));
  if (fixed) rdma_listen(listener, 1);
  exchange(port, port, sizeof port);
  if (fixed) EXPECT(rdma_get_request(listener, &id) == 0 && rdma_accept(id, NULL) == 0);
}

void client(void) {
  exchange(port, port, sizeof port);
  id = make_id(0, port);
  rdma_connect(id, NULL);
}
