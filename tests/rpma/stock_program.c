/*
 * A program for the original librpma, built with Debian's header. Either side runs on either
 * library, and prints which.
 *
 *   stock_program server|client ADDRESS PORT
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <librpma.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define OK(call) REQUIRE((call) == 0)

enum { kAlways = RPMA_F_COMPLETION_ALWAYS, kQuiet = RPMA_F_COMPLETION_ON_ERROR };
enum { kEveryUsage = 0xff, kDescriptorSize = 21 };

static uint64_t words[8];
static struct rpma_peer* peer;
static struct rpma_mr_local* mr;
static struct rpma_conn_cfg* cfg;
static struct rpma_conn_req* req;
static struct rpma_conn* conn;
static struct rpma_cq *cq, *rcq;

static struct ibv_wc await(struct rpma_cq* queue, enum ibv_wc_opcode opcode, const void* context) {
  struct ibv_wc wc;
  int code;
  while ((code = rpma_cq_get_wc(queue, 1, &wc, NULL)) == RPMA_E_NO_COMPLETION) {
    OK(rpma_cq_wait(queue));
  }
  OK(code);
  REQUIRE(wc.status == IBV_WC_SUCCESS && wc.opcode == opcode && wc.wr_id == (uintptr_t)context);
  return wc;
}

static void await_event(enum rpma_conn_event expected) {
  enum rpma_conn_event event;
  OK(rpma_conn_next_event(conn, &event));
  REQUIRE(event == expected);
}

static void check_defaults(void) {
  uint32_t size;
  int timeout;
  bool flag;
  struct rpma_srq* srq;
  REQUIRE(rpma_conn_cfg_get_sq_size(cfg, &size) == 0 && size == 10);
  REQUIRE(rpma_conn_cfg_get_rq_size(cfg, &size) == 0 && size == 10);
  REQUIRE(rpma_conn_cfg_get_cq_size(cfg, &size) == 0 && size == 10);
  REQUIRE(rpma_conn_cfg_get_rcq_size(cfg, &size) == 0 && size == 0);
  REQUIRE(rpma_conn_cfg_get_timeout(cfg, &timeout) == 0 && timeout == RPMA_DEFAULT_TIMEOUT_MS);
  REQUIRE(rpma_conn_cfg_get_compl_channel(cfg, &flag) == 0 && !flag);
  REQUIRE(rpma_conn_cfg_get_srq(cfg, &srq) == 0 && !srq);
  REQUIRE(rpma_conn_cfg_set_timeout(cfg, -1) == RPMA_E_INVAL);

  struct rpma_srq_cfg* srq_cfg;
  OK(rpma_srq_cfg_new(&srq_cfg));
  REQUIRE(rpma_srq_cfg_get_rq_size(srq_cfg, &size) == 0 && size == 20);
  REQUIRE(rpma_srq_cfg_get_rcq_size(srq_cfg, &size) == 0 && size == 20);
  REQUIRE(rpma_srq_cfg_delete(&srq_cfg) == 0 && !srq_cfg);

  enum rpma_log_level level;
  REQUIRE(rpma_log_get_threshold(RPMA_LOG_THRESHOLD, &level) == 0);
  REQUIRE(level == RPMA_LOG_LEVEL_WARNING);
  REQUIRE(rpma_log_get_threshold(RPMA_LOG_THRESHOLD_AUX, &level) == 0 &&
          level == RPMA_LOG_DISABLED);
  OK(rpma_log_set_threshold(RPMA_LOG_THRESHOLD, RPMA_LOG_DISABLED));
}

static void establish(const struct rpma_conn_private_data* data) {
  OK(rpma_conn_req_connect(&req, data, &conn));
  await_event(RPMA_CONN_ESTABLISHED);
  OK(rpma_conn_get_cq(conn, &cq));
  OK(rpma_conn_get_rcq(conn, &rcq));
}

static void server(const char* address, const char* port) {
  char offer[kDescriptorSize + 1];
  size_t size;
  struct rpma_peer_cfg* declared;
  OK(rpma_peer_cfg_new(&declared));
  OK(rpma_peer_cfg_set_direct_write_to_pmem(declared, true));
  REQUIRE(rpma_mr_get_descriptor_size(mr, &size) == 0 && size == kDescriptorSize);
  REQUIRE(rpma_peer_cfg_get_descriptor_size(declared, &size) == 0 && size == 1);
  OK(rpma_mr_get_descriptor(mr, offer));
  OK(rpma_peer_cfg_get_descriptor(declared, offer + kDescriptorSize));
  OK(rpma_peer_cfg_delete(&declared));
  words[0] = 100;

  struct rpma_ep* ep;
  struct rpma_conn_private_data data;
  OK(rpma_ep_listen(peer, address, port, &ep));
  printf("Listening on port %s\n", port);
  fflush(stdout);
  OK(rpma_conn_cfg_set_rcq_size(cfg, 4));
  OK(rpma_ep_next_conn_req(ep, cfg, &req));
  REQUIRE(rpma_conn_req_get_private_data(req, &data) == 0 && strcmp(data.ptr, "hello") == 0);
  OK(rpma_conn_req_recv(req, mr, 40, 8, "first"));
  OK(rpma_conn_req_recv(req, mr, 48, 8, "second"));
  establish(&(struct rpma_conn_private_data){offer, sizeof offer});

  REQUIRE(ntohl(await(rcq, IBV_WC_RECV_RDMA_WITH_IMM, "first").imm_data) == 11);
  REQUIRE(ntohl(await(rcq, IBV_WC_RECV, "second").imm_data) == 12);
  REQUIRE(words[1] == 101 && words[2] == 102 && words[3] == 101 && words[6] == 101);
  OK(rpma_send(conn, mr, 16, 8, kQuiet, NULL));
  await_event(RPMA_CONN_CLOSED);
  OK(rpma_conn_disconnect(conn));
  OK(rpma_ep_shutdown(&ep));
}

static void client(const char* address, const char* port) {
  OK(rpma_conn_req_new(peer, address, port, NULL, &req));
  establish(&(struct rpma_conn_private_data){"hello", 6});
  REQUIRE(!rcq);

  struct rpma_conn_private_data data;
  struct rpma_mr_remote* remote;
  struct rpma_peer_cfg* declared;
  size_t size;
  int types;
  OK(rpma_conn_get_private_data(conn, &data));
  REQUIRE(rpma_mr_remote_from_descriptor(data.ptr, kDescriptorSize - 1, &remote) == RPMA_E_INVAL);
  OK(rpma_mr_remote_from_descriptor(data.ptr, data.len, &remote));
  REQUIRE(rpma_mr_remote_get_size(remote, &size) == 0 && size == sizeof words);
  REQUIRE(rpma_mr_remote_get_flush_type(remote, &types) == 0 && types == 0x30);
  REQUIRE(rpma_flush(conn, remote, 0, 8, RPMA_FLUSH_TYPE_PERSISTENT, kAlways, NULL) ==
          RPMA_E_NOSUPP);
  OK(rpma_peer_cfg_from_descriptor((char*)data.ptr + kDescriptorSize, 1, &declared));
  OK(rpma_conn_apply_remote_peer_cfg(conn, declared));
  OK(rpma_peer_cfg_delete(&declared));

  OK(rpma_read(conn, mr, 0, remote, 0, 8, kAlways, "read"));
  await(cq, IBV_WC_RDMA_READ, "read");
  REQUIRE(words[0] == 100);

  const uint64_t tail = 102;
  words[1] = 101;
  OK(rpma_write(conn, remote, 8, mr, 8, 8, kQuiet, NULL));
  OK(rpma_flush(conn, remote, 8, 8, RPMA_FLUSH_TYPE_PERSISTENT, kQuiet, NULL));
  REQUIRE(rpma_atomic_write(conn, remote, 4, (const char*)&tail, kQuiet, NULL) == RPMA_E_INVAL);
  OK(rpma_atomic_write(conn, remote, 16, (const char*)&tail, kQuiet, NULL));
  OK(rpma_write(conn, NULL, 0, NULL, 0, 0, kQuiet, NULL));
  OK(rpma_flush(conn, remote, 16, 8, RPMA_FLUSH_TYPE_VISIBILITY, kAlways, "flush"));
  await(cq, IBV_WC_RDMA_READ, "flush");

  OK(rpma_recv(conn, mr, 56, 8, "reply"));
  OK(rpma_write_with_imm(conn, remote, 24, mr, 8, 8, kQuiet, 11, NULL));
  OK(rpma_send_with_imm(conn, mr, 8, 8, kQuiet, 12, NULL));
  REQUIRE(await(cq, IBV_WC_RECV, "reply").byte_len == 8 && words[7] == 102);
  OK(rpma_conn_disconnect(conn));
  await_event(RPMA_CONN_CLOSED);
  OK(rpma_mr_remote_delete(&remote));
}

int main(int argc, char** argv) {
  REQUIRE(argc == 4);
  const bool serves = strcmp(argv[1], "server") == 0;
  struct ibv_context* device;
  OK(rpma_conn_cfg_new(&cfg));
  check_defaults();
  OK(rpma_utils_get_ibv_context(
      argv[2], serves ? RPMA_UTIL_IBV_CONTEXT_LOCAL : RPMA_UTIL_IBV_CONTEXT_REMOTE, &device));
  OK(rpma_peer_new(device, &peer));
  OK(rpma_mr_reg(peer, words, sizeof words, kEveryUsage, &mr));
  (serves ? server : client)(argv[2], argv[3]);
  OK(rpma_conn_delete(&conn));
  OK(rpma_conn_cfg_delete(&cfg));
  OK(rpma_mr_dereg(&mr));
  OK(rpma_peer_delete(&peer));
  printf("Passed on %s library\n", dlsym(RTLD_DEFAULT, "rpma_write_atomic") ? "our" : "the stock");
  return 0;
}
