#include "pair.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>

enum {
  kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC
};

const char* argument;
bool fixed;
struct ibv_context* context;
struct ibv_pd* pd;
struct ibv_comp_channel* channel;
struct ibv_cq* cq;
struct ibv_qp* qp;
char* buffer;
struct ibv_mr* mr;
struct Card peer;

struct ibv_qp_init_attr shape = {
    .qp_type = IBV_QPT_RC,
    .cap = {.max_send_wr = kDepth, .max_recv_wr = kDepth, .max_send_sge = 1, .max_recv_sge = 1}};
struct ibv_qp_attr terms = {.port_num = 1,
                            .qkey = kQkey,
                            .qp_access_flags = kRemoteAccess,
                            .path_mtu = IBV_MTU_1024,
                            .ah_attr = {.is_global = 1, .grh.hop_limit = 1, .port_num = 1},
                            .max_rd_atomic = 1,
                            .max_dest_rd_atomic = 1,
                            .min_rnr_timer = 12,
                            .timeout = 18,
                            .retry_cnt = 7,
                            .rnr_retry = 7};

static int to_peer;

void expect(bool holds, const char* condition) {
  if (holds) return;
  fprintf(stderr, "failed: %s\n", condition);
  _exit(1);
}

void exchange(const void* ours, void* theirs, size_t size) {
  send(to_peer, ours, size, MSG_NOSIGNAL);
  recv(to_peer, theirs, size, MSG_WAITALL);
}

void meet(void) {
  char token = 0;
  exchange(&token, &token, sizeof token);
}

void remake_qp(void) {
  if (qp) EXPECT(ibv_destroy_qp(qp) == 0);
  struct ibv_qp_init_attr wanted = shape;
  qp = ibv_create_qp(pd, &wanted);
  EXPECT(qp != NULL);
}

void register_buffer(size_t length, int access) {
  if (mr) EXPECT(ibv_dereg_mr(mr) == 0);
  mr = ibv_reg_mr(pd, buffer, length, access);
  EXPECT(mr != NULL);
}

void swap_cards(void) {
  struct Card ours = {
      .qpn = qp->qp_num, .psn = 100, .address = (uintptr_t)buffer, .rkey = mr->rkey};
  struct ibv_port_attr port;
  EXPECT(ibv_query_port(context, 1, &port) == 0 && ibv_query_gid(context, 1, 0, &ours.gid) == 0);
  ours.lid = port.lid;
  exchange(&ours, &peer, sizeof peer);
  terms.sq_psn = ours.psn;
  terms.rq_psn = peer.psn;
  terms.dest_qp_num = peer.qpn;
  terms.ah_attr.grh.dgid = peer.gid;
  terms.ah_attr.dlid = peer.lid;
}

int move_qp(enum ibv_qp_state state) {
  const bool datagrams = qp->qp_type == IBV_QPT_UD;
  const bool reliable = !datagrams && qp->qp_type != IBV_QPT_UC;
  int mask = IBV_QP_STATE;
  if (state == IBV_QPS_INIT) {
    mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT | (datagrams ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  } else if (state == IBV_QPS_RTR) {
    if (!datagrams) mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    if (reliable) mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
  } else if (state == IBV_QPS_RTS) {
    mask |= IBV_QP_SQ_PSN;
    if (reliable)
      mask |= IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  }
  terms.qp_state = state;
  return ibv_modify_qp(qp, &terms, mask);
}

void connect_qp(void) {
  if (peer.qpn == 0) swap_cards();
  EXPECT(move_qp(IBV_QPS_INIT) == 0 && move_qp(IBV_QPS_RTR) == 0 && move_qp(IBV_QPS_RTS) == 0);
  meet();
}

struct ibv_send_wr* request(enum ibv_wr_opcode opcode, uint32_t length) {
  static struct ibv_sge sge;
  static struct ibv_send_wr wr;
  sge = (struct ibv_sge){(uintptr_t)buffer, length, mr->lkey};
  wr = (struct ibv_send_wr){.wr_id = wr.wr_id + 1,
                            .sg_list = &sge,
                            .num_sge = 1,
                            .opcode = opcode,
                            .send_flags = IBV_SEND_SIGNALED,
                            .wr.rdma = {peer.address, peer.rkey}};
  return &wr;
}

int post(struct ibv_send_wr* wr) {
  struct ibv_send_wr* bad = NULL;
  return ibv_post_send(qp, wr, &bad);
}

int receive(uint32_t length) {
  struct ibv_sge sge = {(uintptr_t)buffer + mr->length - length, length, mr->lkey};
  struct ibv_recv_wr wr = {.sg_list = &sge, .num_sge = 1};
  struct ibv_recv_wr* bad = NULL;
  return qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad);
}

struct ibv_wc completion(void) {
  struct ibv_wc wc;
  int found = 0;
  for (const time_t deadline = time(NULL) + 30; (found = ibv_poll_cq(cq, 1, &wc)) == 0;) {
    EXPECT(time(NULL) < deadline);
    sched_yield();
  }
  EXPECT(found == 1);
  return wc;
}

bool await_event(void) {
  struct pollfd wanted = {.fd = channel->fd, .events = POLLIN};
  struct ibv_cq* source = NULL;
  void* cookie = NULL;
  return poll(&wanted, 1, 3000) == 1 && ibv_get_cq_event(channel, &source, &cookie) == 0;
}

static void open_device(void) {
  struct ibv_device** devices = ibv_get_device_list(NULL);
  EXPECT(devices && devices[0]);
  EXPECT((context = ibv_open_device(devices[0])) != NULL);
  ibv_free_device_list(devices);
  EXPECT((pd = ibv_alloc_pd(context)) != NULL);
  EXPECT((channel = ibv_create_comp_channel(context)) != NULL);
  EXPECT((cq = ibv_create_cq(context, 4 * kDepth, NULL, channel, 0)) != NULL);
  buffer = mmap(NULL, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  EXPECT(buffer != MAP_FAILED);
  register_buffer(4000, IBV_ACCESS_LOCAL_WRITE | kRemoteAccess);
  shape.send_cq = shape.recv_cq = cq;
  remake_qp();
}

int main(int argc, char** argv) {
  argument = argc > 1 ? argv[1] : "";
  fixed = strcmp(argument, "fixed") == 0;
  int ends[2];
  EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
  const pid_t child = fork();
  EXPECT(child >= 0);
  const bool serves = child == 0;
  if (serves) prctl(PR_SET_PDEATHSIG, SIGKILL);
  prctl(PR_SET_NAME, serves ? "server" : "client");
  to_peer = ends[serves];
  close(ends[!serves]);

  open_device();
  (serves ? server : client)();
  meet();
  int status = 0;
  return !serves && (waitpid(child, &status, 0) != child || status != 0);
}
