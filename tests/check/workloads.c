// Correct programs, whose clients print what the device does under --fault, --like and --chaos.
#include <pthread.h>
#include <stdio.h>

#include "scenarios.h"

// The status of a write, a read, a send and another write.
static void statuses(void) {
  connect_qp();
  receive(8);
  meet();
  if (serving) return;
  const enum ibv_wr_opcode opcodes[] = {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_SEND,
                                        IBV_WR_RDMA_WRITE};
  for (size_t i = 0; i < sizeof opcodes / sizeof *opcodes; ++i) {
    EXPECT(post(request(opcodes[i], 8)) == 0);
    printf("%d ", completion().status);
  }
}

// A letter for each of 40 calls: x if it fails with ENOSPC.
static void calls(void) {
  struct ibv_qp_attr attr;
  for (int i = 0; !serving && i < 40; ++i) {
    const int error = ibv_query_qp(qp, &attr, IBV_QP_STATE, &shape);
    putchar(error == 0 ? '.' : error == ENOSPC ? 'x' : '?');
  }
}

// Which of 200 numbered messages arrive, in their order.
static void stream(enum ibv_qp_type type) {
  enum { kMessages = 200 };
  shape.qp_type = type;
  shape.cap.max_recv_wr = 3 * kMessages;
  shape.send_cq = shape.recv_cq = cq = ibv_create_cq(context, 3 * kMessages, NULL, NULL, 0);
  terms.timeout = 16;
  remake_qp();
  connect_qp();
  for (int i = 0; !serving && i < 3 * kMessages; ++i) receive(3000);
  meet();
  struct ibv_ah* ah = ibv_create_ah(pd, &terms.ah_attr);
  for (uint32_t i = 0; serving && i < kMessages; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_SEND_WITH_IMM, type == IBV_QPT_RC ? 3000 : 8);
    wr->imm_data = i;
    wr->wr.ud.ah = ah;
    wr->wr.ud.remote_qpn = peer.qpn;
    wr->wr.ud.remote_qkey = kQkey;
    EXPECT(post(wr) == 0 && completion().status == IBV_WC_SUCCESS);
  }
  // The test says how many to wait for.
  int wanted = 0;
  EXPECT(serving || scanf("%d", &wanted) == 1);
  while (wanted-- > 0) printf("%u\n", completion().imm_data);
}

static void reliable(void) { stream(IBV_QPT_RC); }
static void datagrams(void) { stream(IBV_QPT_UD); }

static void print_event(void) {
  struct ibv_async_event event;
  EXPECT(ibv_get_async_event(context, &event) == 0);
  printf("%s, ", ibv_event_type_str(event.event_type));
  ibv_ack_async_event(&event);
}

static void port_down(void) {
  terms.timeout = 16;
  connect_qp();
  if (serving) return;
  post(request(IBV_WR_RDMA_WRITE, 8));
  print_event();
  print_event();
  printf("%d", completion().status);
}

static void device_fatal(void) {
  connect_qp();
  if (serving) return;
  post(request(IBV_WR_RDMA_WRITE, 8));
  print_event();
  printf("%d, ", completion().status);
  printf("%s, ", ibv_alloc_pd(context) ? "PD" : strerror(errno));
  printf("%d", ibv_destroy_qp(qp));
}

static bool can_create(enum ibv_qp_type type, uint32_t inline_bytes) {
  struct ibv_qp_init_attr wanted = shape;
  wanted.qp_type = type;
  wanted.cap.max_inline_data = inline_bytes;
  struct ibv_qp* made = ibv_create_qp(pd, &wanted);
  return made && ibv_destroy_qp(made) == 0;
}

// What ibv_query_device does not tell: the most inline bytes of RC, UC and UD, or -1.
static void inline_sizes(void) {
  for (enum ibv_qp_type type = IBV_QPT_RC; !serving && type <= IBV_QPT_UD; ++type) {
    int most = -1;
    for (int step = 1 << 12; step > 0; step /= 2) most += can_create(type, most + step) ? step : 0;
    printf("%d ", most);
  }
}

static void capacities(void) {
  shape.cap = (struct ibv_qp_cap){5, 3, 1, 1, 7};
  if (serving || !ibv_create_qp(pd, &shape)) return;
  printf("%u %u %u %d", shape.cap.max_send_wr, shape.cap.max_recv_wr, shape.cap.max_inline_data,
         ibv_create_cq(context, 5, NULL, NULL, 0)->cqe);
}

static void multicast(void) {
  shape.qp_type = IBV_QPT_UD;
  remake_qp();
  const union ibv_gid group = {{0xff, 0x0e}};
  printf("%s", serving ? "" : strerror(ibv_attach_mcast(qp, &group, 0)));
  ibv_detach_mcast(qp, &group, 0);
}

// The junk of a failed completion, which comes from the seed.
static void junk(void) {
  connect_qp();
  receive(8);
  move_qp(IBV_QPS_ERR);
  const struct ibv_wc wc = completion();
  if (!serving) printf("%u %u %u %u", wc.byte_len, wc.imm_data, wc.src_qp, wc.wc_flags);
}

// Stays with 5 requests in its send queue, the last 3 of them unsignaled, and 2 receives.
static void hung(void) {
  connect_qp();
  receive(8), receive(8);
  for (int i = 0; !serving && i < 5; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, 100);
    wr->send_flags = i < 2 ? IBV_SEND_SIGNALED : 0;
    post(wr);
  }
  if (!serving) printf("%d\n", getpid());
  fflush(stdout);
  pause();
}

static void deepen(uint32_t depth) {
  shape.cap.max_send_wr = depth;
  shape.send_cq = shape.recv_cq = cq = ibv_create_cq(context, 2 * (int)depth, NULL, channel, 0);
  remake_qp();
}

// The buffer of a fenced write is filled by a read from long before.
static void far_fence(void) {
  enum { kBetween = 300 };
  deepen(kBetween + 2);
  buffer[0] = serving;
  connect_qp();
  if (serving) return;
  post(request(IBV_WR_RDMA_READ, 8));
  for (int i = 0; i <= kBetween; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, i == kBetween ? 8 : 0);
    if (i == kBetween) wr->send_flags |= IBV_SEND_FENCE;
    post(wr);
  }
  for (int i = 0; i < kBetween + 2; ++i) completion();
}

static void* await_cq_event(void* cookie) {
  struct ibv_cq* source = NULL;
  ibv_get_cq_event(channel, &source, &cookie);
  return NULL;
}

// One thread sleeps while another polls, and arms only later.
static void poll_then_arm(void) {
  connect_qp();
  if (serving) return;
  pthread_t sleeper = 0;
  pthread_create(&sleeper, NULL, await_cq_event, NULL);
  struct ibv_wc wc;
  for (int i = 0; i < 150; ++i) ibv_poll_cq(cq, 1, &wc), usleep(10000);
  ibv_req_notify_cq(cq, 0);
  post(request(IBV_WR_RDMA_WRITE, 8));
  pthread_join(sleeper, NULL);
}

// How many completions can be polled once the last-WQE event has come.
static void last_wqe(void) {
  enum { kWrites = 100 };
  shape.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
  deepen(kWrites);
  receive(8);
  connect_qp();
  for (int i = 0; !serving && i < kWrites; ++i) post(request(IBV_WR_RDMA_WRITE, 8));
  if (serving) post(request(IBV_WR_SEND, 8)), completion();
  meet();
  if (serving) return;
  move_qp(IBV_QPS_ERR);
  print_event();
  struct ibv_wc wc[2 * kWrites];
  printf("%d", ibv_poll_cq(cq, 2 * kWrites, wc));
}

const struct Scenario kWorkloads[] = {{"far-fence", far_fence},
                                      {"poll-then-arm", poll_then_arm},
                                      {"last-wqe", last_wqe},
                                      {"statuses", statuses},
                                      {"calls", calls},
                                      {"reliable", reliable},
                                      {"datagrams", datagrams},
                                      {"port-down", port_down},
                                      {"device-fatal", device_fatal},
                                      {"inline-sizes", inline_sizes},
                                      {"capacities", capacities},
                                      {"multicast", multicast},
                                      {"junk", junk},
                                      {"hung", hung},
                                      {NULL}};
