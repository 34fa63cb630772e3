// The misuses that examples/mistakes has no program for.
#include <fcntl.h>
#include <rdma/rdma_cma.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "scenarios.h"

static void write_once(uint32_t length) {
  if (serving) return;
  post(request(IBV_WR_RDMA_WRITE, length));
  completion();
}

static void connect_and_write(void) {
  connect_qp();
  write_once(8);
}

static void impatient(void) {
  terms.timeout = 12;
  terms.retry_cnt = 1;
  connect_and_write();
}

static void system_call(void) {
  ibv_create_cq(context, 0, NULL, NULL, 0);  // UBSan needs a pipe to look at the first refusal.
  struct rlimit files;
  getrlimit(RLIMIT_NOFILE, &files);
  setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, files.rlim_max});
  if (!serving) ibv_create_comp_channel(context);
  setrlimit(RLIMIT_NOFILE, &files);
}

static void unsupported(void) {
  shape.qp_type = IBV_QPT_RAW_PACKET;
  ibv_create_qp(pd, &shape);
}

static void bad_value(void) {
  terms.port_num = 7;
  move_qp(IBV_QPS_INIT);
}

static void forbidden_attribute(void) {
  terms.qp_state = IBV_QPS_INIT;
  ibv_modify_qp(
      qp, &terms,
      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_SQ_PSN);
}

static void foreign_object(void) {
  shape.send_cq = ibv_create_cq(ibv_open_device(context->device), 1, NULL, NULL, 0);
  ibv_create_qp(pd, &shape);
}

static void no_object(void) {
  ibv_dereg_mr(mr);
  ibv_dereg_mr(mr);
}

static void overwritten(void) {
  ++mr->handle;
  ibv_dereg_mr(mr);
}

static void strays(void) {
  if (serving) return;
  shape.send_cq = (struct ibv_cq*)&cq;
  ibv_create_qp(pd, &shape);
  shape.send_cq = NULL;
  ibv_create_qp(pd, &shape);
  ibv_alloc_pd(NULL);
  ibv_reg_mr(pd, buffer, 8, (int)IBV_ACCESS_REMOTE_ATOMIC);
}

static void in_use(void) {
  for (int i = 0; i < 2; ++i) ibv_reg_mr(pd, buffer, 8, 0);
  ibv_dealloc_pd(pd);
}

static struct ibv_xrcd* private_domain(void) {
  struct ibv_xrcd_init_attr domain = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1,
                                      O_CREAT};
  return ibv_open_xrcd(context, &domain);
}

static void make_xrc_srq(struct ibv_xrcd* domain) {
  struct ibv_srq_init_attr_ex queue = {.attr = {4, 1},
                                       .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                                    IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                                       .srq_type = IBV_SRQT_XRC,
                                       .pd = pd,
                                       .xrcd = domain,
                                       .cq = cq};
  ibv_create_srq_ex(context, &queue);
}

// The device finds this mistake only after it has made the SRQ.
static void xrc_srq_without_domain(void) { make_xrc_srq(NULL); }

static void rare_users(void) {
  connect_qp();
  if (serving) return;
  struct ibv_xrcd* domain = private_domain();
  struct ibv_qp_init_attr_ex target = {
      .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = domain};
  struct ibv_qp* first = ibv_create_qp_ex(context, &target);
  struct ibv_qp_open_attr again = {
      .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
      .qp_num = first->qp_num,
      .xrcd = domain,
      .qp_type = IBV_QPT_XRC_RECV};
  ibv_open_qp(context, &again);
  ibv_destroy_qp(first);  // The QP outlives this handle.
  make_xrc_srq(domain);
  ibv_close_xrcd(domain);

  struct ibv_parent_domain_init_attr parent = {.pd = ibv_alloc_pd(context)};
  ibv_alloc_parent_domain(context, &parent);
  ibv_dealloc_pd(parent.pd);

  register_buffer(8, IBV_ACCESS_MW_BIND);
  struct ibv_mw_bind bind = {.send_flags = IBV_SEND_SIGNALED,
                             .bind_info = {mr, (uintptr_t)buffer, 8, IBV_ACCESS_REMOTE_READ}};
  ibv_bind_mw(qp, ibv_alloc_mw(pd, IBV_MW_TYPE_1), &bind);
  completion();
  ibv_dereg_mr(mr);
}

static void past_limit(void) {
  shape.cap.max_recv_sge = 1000;
  ibv_create_qp(pd, &shape);
}

static void below_limit(void) { ibv_create_cq(context, -1, NULL, NULL, 0); }

static void page_protection(void) {
  mprotect(buffer, kBufferBytes, PROT_READ);
  ibv_reg_mr(pd, buffer, 8, (int)IBV_ACCESS_LOCAL_WRITE);
}

static void local_sink(void) {
  if (!serving) register_buffer(8, IBV_ACCESS_LOCAL_WRITE);
  connect_qp();
  if (!serving) post(request(IBV_WR_RDMA_READ, 8)), completion();
}

static void gid_hole(void) {
  struct ibv_gid_entry entry;
  EXPECT(serving || ibv_query_gid_ex(context, 1, 7, &entry, 0) == 0);
}

static void second_sge(void) {
  shape.cap.max_send_sge = 2;
  remake_qp();
  connect_qp();
  if (serving) return;
  struct ibv_send_wr* wr = request(IBV_WR_RDMA_WRITE, 8);
  struct ibv_sge sges[] = {*wr->sg_list, {(uintptr_t)buffer + mr->length - 4, 8, mr->lkey}};
  wr->sg_list = sges;
  wr->num_sge = 2;
  post(wr);
  completion();
}

static void queue_full(void) {
  move_qp(IBV_QPS_INIT);
  for (int i = 0; i <= kDepth; ++i) receive(8);
}

static void unknown_key(void) {
  connect_qp();
  peer.rkey = 0x1234;
  write_once(8);
}

static void refused_immediate(void) {
  connect_qp();
  peer.rkey = 0x1234;
  serving ? receive(8) : post(request(IBV_WR_RDMA_WRITE_WITH_IMM, 8));
  EXPECT(completion().status == (serving ? IBV_WC_LOC_ACCESS_ERR : IBV_WC_REM_ACCESS_ERR));
}

static void other_qp(void) {
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
  connect_qp();
  struct ibv_send_wr* bind = request(IBV_WR_BIND_MW, 0);
  bind->bind_mw.mw = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
  bind->bind_mw.rkey = ibv_inc_rkey(bind->bind_mw.mw->rkey);
  bind->bind_mw.bind_info =
      (struct ibv_mw_bind_info){mr, (uintptr_t)buffer, 8, IBV_ACCESS_REMOTE_WRITE};
  const uint32_t rkey = bind->bind_mw.rkey;
  post(bind);
  completion();
  remake_qp();
  swap_cards();
  exchange(&rkey, &peer.rkey, sizeof rkey);
  connect_and_write();
}

static void no_window(void) {
  connect_qp();
  struct ibv_send_wr* invalidation = request(IBV_WR_LOCAL_INV, 0);
  invalidation->invalidate_rkey = mr->rkey;
  post(invalidation);
  completion();
}

static void no_xrc_srq(void) {
  struct ibv_qp_init_attr_ex end = {.send_cq = cq,
                                    .cap = shape.cap,
                                    .qp_type = serving ? IBV_QPT_XRC_RECV : IBV_QPT_XRC_SEND,
                                    .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_XRCD,
                                    .pd = pd,
                                    .xrcd = private_domain()};
  qp = ibv_create_qp_ex(context, &end);
  connect_and_write();
}

static void deregistered(void) {
  connect_qp();
  if (serving) ibv_dereg_mr(mr);
  meet();
  write_once(8);
}

static void other_pd(void) {
  pd = ibv_alloc_pd(context);
  register_buffer(8, IBV_ACCESS_LOCAL_WRITE);
  connect_and_write();
}

static void region_access(void) {
  register_buffer(8, IBV_ACCESS_LOCAL_WRITE);
  connect_and_write();
}

static void qp_access(void) {
  terms.qp_access_flags = IBV_ACCESS_REMOTE_READ;
  connect_and_write();
}

static void unmap_then_deregister(void) {
  munmap(buffer, kBufferBytes);
  ibv_dereg_mr(mr);
}

static void unmapped(void) {
  unmap_then_deregister();
  // Not the buffer, whose place the next mmap of any thread may take. Nothing is ever mapped here.
  ibv_reg_mr(pd, (void*)0x1000, 8, (int)IBV_ACCESS_LOCAL_WRITE);
}

static void replaced(void) {
  register_buffer(kBufferBytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  connect_qp();
  if (serving) {
    EXPECT(mmap(buffer, kBufferBytes, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == buffer);
  }
  meet();
  write_once(8);
}

static void bad_length(void) {
  connect_qp();
  struct ibv_send_wr* wr = request(IBV_WR_ATOMIC_FETCH_AND_ADD, 4);
  wr->wr.atomic.rkey = peer.rkey;
  if (!serving && post(wr) == 0) completion();
}

static void mtu_mismatch(void) {
  if (!serving) terms.path_mtu = IBV_MTU_512;
  connect_qp();
  write_once(2000);
}

static void no_route(void) {
  swap_cards();
  terms.ah_attr.grh.dgid =
      (union ibv_gid){.raw = {0xfd, [15] = 1}};  // Refused before any packet is sent.
  move_qp(IBV_QPS_INIT);
  move_qp(IBV_QPS_RTR);
}

static void peer_missing(void) {
  swap_cards();
  ++terms.dest_qp_num;
  impatient();
}

static void peer_dead(void) {
  connect_and_write();
  meet();
  if (serving) _exit(0);
  meet();
  do {
    post(request(IBV_WR_RDMA_WRITE, 8));
  } while (completion().status == IBV_WC_SUCCESS && ++buffer[0] != 0 && usleep(10000) == 0);
}

static void peer_not_ready(void) {
  swap_cards();
  if (!serving) return impatient();
  move_qp(IBV_QPS_INIT);
  meet();
}

static void peer_mismatch(void) {
  swap_cards();
  if (serving) terms.dest_qp_num = 5;
  impatient();
}

static void qkey_mismatch(void) {
  shape.qp_type = IBV_QPT_UD;
  remake_qp();
  connect_qp();
  if (serving) return;
  struct ibv_send_wr* wr = request(IBV_WR_SEND, 8);
  wr->wr.ud.ah = ibv_create_ah(pd, &terms.ah_attr);
  wr->wr.ud.remote_qpn = peer.qpn;
  wr->wr.ud.remote_qkey = kQkey + 1;
  post(wr);
  completion();
}

// The second datagram finds the server's only receive used.
static void outrun_receiver(void) {
  shape.qp_type = IBV_QPT_UD;
  remake_qp();
  connect_qp();
  if (serving) receive(64);
  meet();
  for (int i = 0; !serving && i < 2; ++i) {
    struct ibv_send_wr* wr = request(IBV_WR_SEND, 8);
    wr->wr.ud.ah = ibv_create_ah(pd, &terms.ah_attr);
    wr->wr.ud.remote_qpn = peer.qpn;
    wr->wr.ud.remote_qkey = kQkey;
    post(wr);
    completion();
  }
  meet();
}

// A QP is dropped with a flushed receive before it was ever connected.
static void never_connected(void) {
  move_qp(IBV_QPS_INIT);
  receive(8);
  move_qp(IBV_QPS_ERR);
  ibv_destroy_qp(qp);
  struct ibv_wc wc;
  ibv_poll_cq(cq, 1, &wc);
}

// The server's program turns the client's connection request down.
static void declined(void) {
  struct rdma_addrinfo hints = {.ai_flags = serving ? RAI_PASSIVE : 0,
                                .ai_port_space = RDMA_PS_TCP};
  struct ibv_qp_init_attr attr = {.cap = shape.cap, .qp_type = IBV_QPT_RC};
  struct rdma_addrinfo* address = NULL;
  struct rdma_cm_id* id = NULL;
  char port[8] = "0";
  if (!serving) exchange(port, port, sizeof port);
  EXPECT(rdma_getaddrinfo("127.0.0.1", port, &hints, &address) == 0);
  EXPECT(rdma_create_ep(&id, address, NULL, &attr) == 0);
  rdma_freeaddrinfo(address);
  if (serving) {
    struct rdma_cm_id* asking = NULL;
    EXPECT(rdma_listen(id, 1) == 0);
    snprintf(port, sizeof port, "%d", ntohs(rdma_get_src_port(id)));
    exchange(port, port, sizeof port);
    EXPECT(rdma_get_request(id, &asking) == 0 && rdma_reject(asking, NULL, 0) == 0);
  } else {
    EXPECT(rdma_connect(id, NULL) != 0);
  }
  meet();
}

static void rnr_retry(void) {
  connect_qp();
  if (!serving) post(request(IBV_WR_SEND, 8));
  meet();
  if (serving) receive(8);
  completion();
}

static void reuse_after_reply(void) {
  connect_qp();
  receive(8);
  meet();
  if (serving) completion();
  struct ibv_send_wr* first = request(IBV_WR_SEND, 8);
  if (!serving) first->send_flags = 0;
  post(first);
  completion();
  if (serving) return;
  ++buffer[0];
  post(request(IBV_WR_RDMA_WRITE, 0));
  completion();
}

static void unacked_async(void) {
  if (serving) return;
  shape.srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {1, 1}});
  remake_qp();
  move_qp(IBV_QPS_INIT);
  move_qp(IBV_QPS_ERR);
  struct ibv_async_event event;
  ibv_get_async_event(context, &event);
  ibv_destroy_qp(qp);
}

static void unacked_cm(void) {
  if (serving) return;
  struct rdma_event_channel* events = rdma_create_event_channel();
  struct rdma_cm_id* id = NULL;
  struct rdma_cm_event* event = NULL;
  struct sockaddr_in address = {AF_INET, htons(1), {htonl(INADDR_LOOPBACK)}};
  rdma_create_id(events, &id, NULL, RDMA_PS_TCP);
  rdma_resolve_addr(id, NULL, (struct sockaddr*)&address, 1000);
  rdma_get_cm_event(events, &event);
  rdma_destroy_id(id);
}

static void many_repeats(void) {
  for (int i = 0; !serving && i < 1000 * 1000; ++i) post(request(IBV_WR_SEND, 8));
}

static void odd_name(void) {
  if (serving) return;
  prctl(PR_SET_NAME, "a\"\\\n\033[2J\xff");
  post(request(IBV_WR_SEND, 8));
  pause();
}

static void crash(void) {
  if (serving) return;
  post(request(IBV_WR_SEND, 8));
  prctl(PR_SET_DUMPABLE, 0);
  abort();
}

const struct Scenario kMisuses[] = {{"impatient", impatient},
                                    {"system-call", system_call},
                                    {"unsupported", unsupported},
                                    {"bad-value", bad_value},
                                    {"forbidden-attribute", forbidden_attribute},
                                    {"foreign-object", foreign_object},
                                    {"no-object", no_object},
                                    {"overwritten", overwritten},
                                    {"strays", strays},
                                    {"in-use", in_use},
                                    {"rare-users", rare_users},
                                    {"xrc-srq-without-domain", xrc_srq_without_domain},
                                    {"past-limit", past_limit},
                                    {"below-limit", below_limit},
                                    {"page-protection", page_protection},
                                    {"local-sink", local_sink},
                                    {"gid-hole", gid_hole},
                                    {"second-sge", second_sge},
                                    {"queue-full", queue_full},
                                    {"unknown-key", unknown_key},
                                    {"deregistered", deregistered},
                                    {"refused-immediate", refused_immediate},
                                    {"other-qp", other_qp},
                                    {"no-window", no_window},
                                    {"no-xrc-srq", no_xrc_srq},
                                    {"other-pd", other_pd},
                                    {"region-access", region_access},
                                    {"qp-access", qp_access},
                                    {"unmap-then-deregister", unmap_then_deregister},
                                    {"unmapped", unmapped},
                                    {"replaced", replaced},
                                    {"bad-length", bad_length},
                                    {"mtu-mismatch", mtu_mismatch},
                                    {"no-route", no_route},
                                    {"peer-missing", peer_missing},
                                    {"peer-dead", peer_dead},
                                    {"peer-not-ready", peer_not_ready},
                                    {"peer-mismatch", peer_mismatch},
                                    {"qkey-mismatch", qkey_mismatch},
                                    {"rnr-retry", rnr_retry},
                                    {"outrun-receiver", outrun_receiver},
                                    {"declined", declined},
                                    {"never-connected", never_connected},
                                    {"reuse-after-reply", reuse_after_reply},
                                    {"unacked-asynchronous", unacked_async},
                                    {"unacked-CM", unacked_cm},
                                    {"many-repeats", many_repeats},
                                    {"odd-name", odd_name},
                                    {"crash", crash},
                                    {NULL}};
