// Programs that wait for something that never comes, and a few that only seem to.
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>

#include "scenarios.h"

// The client sends `count` messages, which the server has not polled when this returns.
static void deliver(int count) {
  for (int i = 0; serving && i < count; ++i) receive(8);
  meet();
  for (int i = 0; !serving && i < count; ++i) post(request(IBV_WR_SEND, 8)), completion();
  meet();
}

// Waits on the channel in poll(2), as an event loop does, where the library cannot see the wait.
static void wait_on_descriptor(void) { poll(&(struct pollfd){channel->fd, POLLIN}, 1, -1); }

static void partial_drain(void) {
  connect_qp();
  deliver(5);
  if (!serving) return;
  ibv_req_notify_cq(cq, 0);
  struct ibv_wc wc[2];
  ibv_poll_cq(cq, 2, wc);
  wait_on_descriptor();
}

static void never_armed(void) {
  connect_qp();
  deliver(1);
  if (serving) wait_on_descriptor();
}

// The server leaves a CQE unpolled until its standard input ends. It then polls, and fails for
// another reason, which the checker must not blame on the wait.
static void polls_late(void) {
  connect_qp();
  deliver(1);
  if (!serving) return;
  char byte = 0;
  EXPECT(read(STDIN_FILENO, &byte, 1) == 0);
  completion();
  _exit(1);
}

// Is busy until the standard input ends, and then acknowledges the CQ's event.
static void* acknowledge_late(void* unused) {
  char byte = 0;
  EXPECT(read(STDIN_FILENO, &byte, 1) == 0);
  ibv_ack_cq_events(cq, 1);
  return unused;
}

// Is busy until the standard input ends, and then raises an event.
static void* arm_late(void* unused) {
  char byte = 0;
  EXPECT(read(STDIN_FILENO, &byte, 1) == 0);
  ibv_req_notify_cq(cq, 0);
  post(request(IBV_WR_RDMA_WRITE, 8));
  return unused;
}

// The main thread waits in a verb for a busy thread, and then fails for another reason.
static void waits_for_thread(bool destroys) {
  connect_qp();
  if (serving) return meet();
  if (destroys) {
    ibv_req_notify_cq(cq, 0);
    post(request(IBV_WR_RDMA_WRITE, 8));
    EXPECT(await_event());
    completion();
    ibv_destroy_qp(qp);
  }
  pthread_t thread;
  EXPECT(pthread_create(&thread, NULL, destroys ? acknowledge_late : arm_late, NULL) == 0);
  struct ibv_cq* raised = NULL;
  void* cookie = NULL;
  EXPECT((destroys ? ibv_destroy_cq(cq) : ibv_get_cq_event(channel, &raised, &cookie)) == 0);
  _exit(1);
}

static void acknowledges_late(void) { waits_for_thread(true); }
static void arms_late(void) { waits_for_thread(false); }

static void reset_receives(void) {
  connect_qp();
  for (int i = 0; serving && i < 3; ++i) receive(8);
  move_qp(IBV_QPS_RESET);
  meet();
  connect_qp();
  if (!serving) post(request(IBV_WR_SEND, 8)), completion();
}

// Only the client's device is opened with --wire.
static void one_sided_wire(enum ibv_qp_type type) {
  struct ibv_device* device = context->device;
  EXPECT(ibv_close_device(context) == 0);
  if (!serving) setenv("HOSTVERBS_WIRE", "1", 1);
  EXPECT((context = ibv_open_device(device)) != NULL);
  pd = ibv_alloc_pd(context);
  shape.send_cq = shape.recv_cq = cq = ibv_create_cq(context, kDepth, NULL, NULL, 0);
  shape.qp_type = type;
  qp = NULL, mr = NULL;
  register_buffer(8, IBV_ACCESS_LOCAL_WRITE);
  remake_qp();
  terms.timeout = 12;
  terms.retry_cnt = 1;
  connect_qp();
  if (serving) return;
  struct ibv_send_wr* wr = request(IBV_WR_SEND, 8);
  wr->wr.ud.ah = ibv_create_ah(pd, &terms.ah_attr);
  wr->wr.ud.remote_qpn = peer.qpn;
  wr->wr.ud.remote_qkey = kQkey;
  post(wr);
  completion();
}

static void one_sided_wire_rc(void) { one_sided_wire(IBV_QPT_RC); }
static void one_sided_wire_ud(void) { one_sided_wire(IBV_QPT_UD); }

const struct Scenario kStalls[] = {{"partial-drain", partial_drain},
                                   {"never-armed", never_armed},
                                   {"polls-late", polls_late},
                                   {"acknowledges-late", acknowledges_late},
                                   {"arms-late", arms_late},
                                   {"reset-receives", reset_receives},
                                   {"one-sided-wire-rc", one_sided_wire_rc},
                                   {"one-sided-wire-ud", one_sided_wire_ud},
                                   {NULL}};
