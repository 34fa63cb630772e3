/*
 * The C interface of librpma 1.3, as hostverbs implements it. New code may prefer
 * <hostverbs/rpma.hpp>, of which this is a thin layer.
 *
 * Unless its comment says otherwise, a function returns 0 or a negative RPMA_E_* code, and leaves
 * its results alone when it fails. These codes are common to all:
 *   RPMA_E_INVAL     a null pointer, a range outside its region, an access that its usage denies
 *   RPMA_E_NOMEM     no memory
 *   RPMA_E_PROVIDER  verbs or librdmacm failed; errno and the log have the cause
 *
 * A function that destroys takes the address of a handle, accepts a null handle, and always ends
 * with the handle null. It goes on after an error, and returns the first. Objects may be destroyed
 * in any order, but a CQ's handle lasts only as long as its connection or shared receive queue.
 */
#ifndef LIBRPMA_H
#define LIBRPMA_H 1

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

struct rpma_conn;
struct rpma_conn_cfg;
struct rpma_conn_req;
struct rpma_cq;
struct rpma_ep;
struct rpma_mr_local;
struct rpma_mr_remote;
struct rpma_peer;
struct rpma_peer_cfg;
struct rpma_srq;
struct rpma_srq_cfg;

/* Errors */

#define RPMA_E_UNKNOWN (-100000)
#define RPMA_E_NOSUPP (-100001)
#define RPMA_E_PROVIDER (-100002)
#define RPMA_E_NOMEM (-100003)
#define RPMA_E_INVAL (-100004)
#define RPMA_E_NO_COMPLETION (-100005)
#define RPMA_E_NO_EVENT (-100006)
#define RPMA_E_AGAIN (-100007)
#define RPMA_E_SHARED_CHANNEL (-100008)
#define RPMA_E_NOT_SHARED_CHNL (-100009)

/* A constant string for 0 or any code. */
const char* rpma_err_2str(int ret);

/* Devices and peers */

#define RPMA_DEFAULT_TIMEOUT_MS 1000

enum rpma_util_ibv_context_type { RPMA_UTIL_IBV_CONTEXT_LOCAL, RPMA_UTIL_IBV_CONTEXT_REMOTE };

/* The device that has a local address, or that reaches a remote one. Do not close it. */
int rpma_utils_get_ibv_context(const char* addr, enum rpma_util_ibv_context_type type,
                               struct ibv_context** ibv_ctx_ptr);
/* Gives 1 if reads and writes work on memory that is paged on demand, and otherwise 0. */
int rpma_utils_ibv_context_is_odp_capable(struct ibv_context* ibv_ctx, int* is_odp_capable);

/* A peer is this process on one device. Its regions work only with its own connections. */
int rpma_peer_new(struct ibv_context* ibv_ctx, struct rpma_peer** peer_ptr);
int rpma_peer_delete(struct rpma_peer** peer_ptr);

/*
 * What a target declares about its machine: whether a write that has reached persistent memory's
 * controller survives a loss of power. The default is no. It travels as one byte, 0 or 1.
 */
int rpma_peer_cfg_new(struct rpma_peer_cfg** pcfg_ptr);
int rpma_peer_cfg_delete(struct rpma_peer_cfg** pcfg_ptr);
int rpma_peer_cfg_set_direct_write_to_pmem(struct rpma_peer_cfg* pcfg, bool supported);
int rpma_peer_cfg_get_direct_write_to_pmem(const struct rpma_peer_cfg* pcfg, bool* supported);
int rpma_peer_cfg_get_descriptor_size(const struct rpma_peer_cfg* pcfg, size_t* desc_size);
int rpma_peer_cfg_get_descriptor(const struct rpma_peer_cfg* pcfg, void* desc);
int rpma_peer_cfg_from_descriptor(const void* desc, size_t desc_size,
                                  struct rpma_peer_cfg** pcfg_ptr);

/* Memory */

#define RPMA_MR_USAGE_READ_SRC (1 << 0)
#define RPMA_MR_USAGE_READ_DST (1 << 1)
#define RPMA_MR_USAGE_WRITE_SRC (1 << 2)
#define RPMA_MR_USAGE_WRITE_DST (1 << 3)
#define RPMA_MR_USAGE_FLUSH_TYPE_VISIBILITY (1 << 4)
#define RPMA_MR_USAGE_FLUSH_TYPE_PERSISTENT (1 << 5)
#define RPMA_MR_USAGE_SEND (1 << 6)
#define RPMA_MR_USAGE_RECV (1 << 7)

/*
 * Registers the caller's memory for one usage or more. Any region may be sent or written from.
 * READ_DST, WRITE_DST and RECV each need writable memory, and let reads and receives land in it. So
 * does WRITE_SRC if the memory is writable. A flush usage also lets others read it.
 */
int rpma_mr_reg(struct rpma_peer* peer, void* ptr, size_t size, int usage,
                struct rpma_mr_local** mr_ptr);
int rpma_mr_dereg(struct rpma_mr_local** mr_ptr);
int rpma_mr_get_ptr(const struct rpma_mr_local* mr, void** ptr);
int rpma_mr_get_size(const struct rpma_mr_local* mr, size_t* size);
/* ibv_advise_mr on a range. RPMA_E_NOSUPP if the device takes no advice. */
int rpma_mr_advise(struct rpma_mr_local* mr, size_t offset, size_t len, int advice, uint32_t flags);

/* A descriptor has 21 bytes: little-endian u64 address, u64 length and u32 rkey, and the usage. */
int rpma_mr_get_descriptor_size(const struct rpma_mr_local* mr, size_t* desc_size);
int rpma_mr_get_descriptor(const struct rpma_mr_local* mr, void* desc);
/* RPMA_E_INVAL if the descriptor is short, has no usage, or has an impossible length. */
int rpma_mr_remote_from_descriptor(const void* desc, size_t desc_size,
                                   struct rpma_mr_remote** mr_ptr);
int rpma_mr_remote_delete(struct rpma_mr_remote** mr_ptr);
int rpma_mr_remote_get_size(const struct rpma_mr_remote* mr, size_t* size);
/* Gives the region's RPMA_MR_USAGE_FLUSH_TYPE_* bits. */
int rpma_mr_remote_get_flush_type(const struct rpma_mr_remote* mr, int* flush_type);

/* Shared receive queues */

/* Both sizes start at 20. With an rcq_size of 0, receives complete on their connections' CQs. */
int rpma_srq_cfg_new(struct rpma_srq_cfg** cfg_ptr);
int rpma_srq_cfg_delete(struct rpma_srq_cfg** cfg_ptr);
int rpma_srq_cfg_set_rq_size(struct rpma_srq_cfg* cfg, uint32_t rq_size);
int rpma_srq_cfg_get_rq_size(const struct rpma_srq_cfg* cfg, uint32_t* rq_size);
int rpma_srq_cfg_set_rcq_size(struct rpma_srq_cfg* cfg, uint32_t rcq_size);
int rpma_srq_cfg_get_rcq_size(const struct rpma_srq_cfg* cfg, uint32_t* rcq_size);

/* A null cfg means the defaults. */
int rpma_srq_new(struct rpma_peer* peer, struct rpma_srq_cfg* cfg, struct rpma_srq** srq_ptr);
int rpma_srq_delete(struct rpma_srq** srq_ptr);
/* As rpma_recv. */
int rpma_srq_recv(struct rpma_srq* srq, struct rpma_mr_local* dst, size_t offset, size_t len,
                  const void* op_context);
/* Gives null if rcq_size was 0. */
int rpma_srq_get_rcq(const struct rpma_srq* srq, struct rpma_cq** rcq_ptr);

/* The configuration of a connection. Wherever one is taken, null means the defaults. */

int rpma_conn_cfg_new(struct rpma_conn_cfg** cfg_ptr);
int rpma_conn_cfg_delete(struct rpma_conn_cfg** cfg_ptr);
/* For resolving the address, and again the route. Not negative; RPMA_DEFAULT_TIMEOUT_MS at first.
 */
int rpma_conn_cfg_set_timeout(struct rpma_conn_cfg* cfg, int timeout_ms);
int rpma_conn_cfg_get_timeout(const struct rpma_conn_cfg* cfg, int* timeout_ms);
/* The send queue, the receive queue and the main CQ start at 10. The CQ grows to fit the queues. */
int rpma_conn_cfg_set_sq_size(struct rpma_conn_cfg* cfg, uint32_t sq_size);
int rpma_conn_cfg_get_sq_size(const struct rpma_conn_cfg* cfg, uint32_t* sq_size);
int rpma_conn_cfg_set_rq_size(struct rpma_conn_cfg* cfg, uint32_t rq_size);
int rpma_conn_cfg_get_rq_size(const struct rpma_conn_cfg* cfg, uint32_t* rq_size);
int rpma_conn_cfg_set_cq_size(struct rpma_conn_cfg* cfg, uint32_t cq_size);
int rpma_conn_cfg_get_cq_size(const struct rpma_conn_cfg* cfg, uint32_t* cq_size);
/* Starts at 0, for no receive CQ. Above 0, receives and writes with immediate complete there. */
int rpma_conn_cfg_set_rcq_size(struct rpma_conn_cfg* cfg, uint32_t rcq_size);
int rpma_conn_cfg_get_rcq_size(const struct rpma_conn_cfg* cfg, uint32_t* rcq_size);
/* Whether both CQs have one descriptor, for rpma_conn_wait. Not with an SRQ that has a CQ. */
int rpma_conn_cfg_set_compl_channel(struct rpma_conn_cfg* cfg, bool shared);
int rpma_conn_cfg_get_compl_channel(const struct rpma_conn_cfg* cfg, bool* shared);
/* The SRQ must still exist when the configuration is used. */
int rpma_conn_cfg_set_srq(struct rpma_conn_cfg* cfg, struct rpma_srq* srq);
int rpma_conn_cfg_get_srq(const struct rpma_conn_cfg* cfg, struct rpma_srq** srq_ptr);

/* Connecting and listening */

/* What is received may be padded with zeros, and belongs to the request or the connection. */
struct rpma_conn_private_data {
  void* ptr;
  uint8_t len;
};

int rpma_ep_listen(struct rpma_peer* peer, const char* addr, const char* port,
                   struct rpma_ep** ep_ptr);
int rpma_ep_shutdown(struct rpma_ep** ep_ptr);
/* Readable while a request waits. */
int rpma_ep_get_fd(const struct rpma_ep* ep, int* fd);
/* Waits for a request. RPMA_E_NO_EVENT at a signal, or if the descriptor is non-blocking. */
int rpma_ep_next_conn_req(struct rpma_ep* ep, const struct rpma_conn_cfg* cfg,
                          struct rpma_conn_req** req_ptr);

/* Prepares an outgoing request. Nothing is sent yet. */
int rpma_conn_req_new(struct rpma_peer* peer, const char* addr, const char* port,
                      const struct rpma_conn_cfg* cfg, struct rpma_conn_req** req_ptr);
/* An incoming request is rejected. */
int rpma_conn_req_delete(struct rpma_conn_req** req_ptr);
int rpma_conn_req_get_private_data(const struct rpma_conn_req* req,
                                   struct rpma_conn_private_data* pdata);
/* As rpma_recv, for the first messages. It needs a region. */
int rpma_conn_req_recv(struct rpma_conn_req* req, struct rpma_mr_local* dst, size_t offset,
                       size_t len, const void* op_context);
/*
 * Connects or accepts, and uses up the request even if it fails. The outcome is the connection's
 * first event. pdata is null, or has at least one byte.
 */
int rpma_conn_req_connect(struct rpma_conn_req** req_ptr,
                          const struct rpma_conn_private_data* pdata, struct rpma_conn** conn_ptr);

/* Connections */

enum rpma_conn_event {
  RPMA_CONN_UNDEFINED = -1,
  RPMA_CONN_ESTABLISHED,
  RPMA_CONN_CLOSED,
  RPMA_CONN_LOST,
  RPMA_CONN_REJECTED,
  RPMA_CONN_UNREACHABLE
};

/* A constant string for any value. */
const char* rpma_utils_conn_event_2str(enum rpma_conn_event conn_event);

/* Waits for an event. RPMA_E_NO_EVENT at a signal, or if the descriptor is non-blocking. */
int rpma_conn_next_event(struct rpma_conn* conn, enum rpma_conn_event* event);
int rpma_conn_get_event_fd(const struct rpma_conn* conn, int* fd);
/* The active side has it after RPMA_CONN_ESTABLISHED. */
int rpma_conn_get_private_data(const struct rpma_conn* conn, struct rpma_conn_private_data* pdata);
int rpma_conn_get_qp_num(const struct rpma_conn* conn, uint32_t* qp_num);
/* Takes the target's declaration, which a persistent flush needs. */
int rpma_conn_apply_remote_peer_cfg(struct rpma_conn* conn, const struct rpma_peer_cfg* pcfg);
/* Fails what is still posted. Both sides then get RPMA_CONN_CLOSED. */
int rpma_conn_disconnect(struct rpma_conn* conn);
int rpma_conn_delete(struct rpma_conn** conn_ptr);

/*
 * Operations. op_context comes back as the completion's wr_id. RPMA_E_AGAIN means that the queue is
 * full: take completions if there are any, and post again. For an empty read, write, send or
 * receive the regions may be null, with offsets of 0.
 */

#define RPMA_F_COMPLETION_ON_ERROR (1 << 0)
#define RPMA_F_COMPLETION_ALWAYS (1 << 1 | RPMA_F_COMPLETION_ON_ERROR)

int rpma_read(struct rpma_conn* conn, struct rpma_mr_local* dst, size_t dst_offset,
              const struct rpma_mr_remote* src, size_t src_offset, size_t len, int flags,
              const void* op_context);
int rpma_write(struct rpma_conn* conn, struct rpma_mr_remote* dst, size_t dst_offset,
               const struct rpma_mr_local* src, size_t src_offset, size_t len, int flags,
               const void* op_context);
/* Uses up a receive at the target, whose completion has imm in network byte order. */
int rpma_write_with_imm(struct rpma_conn* conn, struct rpma_mr_remote* dst, size_t dst_offset,
                        const struct rpma_mr_local* src, size_t src_offset, size_t len, int flags,
                        uint32_t imm, const void* op_context);
int rpma_send(struct rpma_conn* conn, const struct rpma_mr_local* src, size_t offset, size_t len,
              int flags, const void* op_context);
int rpma_send_with_imm(struct rpma_conn* conn, const struct rpma_mr_local* src, size_t offset,
                       size_t len, int flags, uint32_t imm, const void* op_context);
/* A receive always has a completion. */
int rpma_recv(struct rpma_conn* conn, struct rpma_mr_local* dst, size_t offset, size_t len,
              const void* op_context);

#define RPMA_ATOMIC_WRITE_ALIGNMENT 8

/* Stores 8 bytes at once, at an aligned address, after the flushes before it. src is copied. */
int rpma_atomic_write(struct rpma_conn* conn, struct rpma_mr_remote* dst, size_t dst_offset,
                      const char src[8], int flags, const void* op_context);

enum rpma_flush_type { RPMA_FLUSH_TYPE_PERSISTENT, RPMA_FLUSH_TYPE_VISIBILITY };

/*
 * Completes, as a read, once earlier writes are visible or durable. RPMA_E_NOSUPP if the region
 * lacks that usage, or if durability is asked of a target that has not declared direct write.
 */
int rpma_flush(struct rpma_conn* conn, struct rpma_mr_remote* dst, size_t dst_offset, size_t len,
               enum rpma_flush_type type, int flags, const void* op_context);

/* Completions */

int rpma_conn_get_cq(const struct rpma_conn* conn, struct rpma_cq** cq_ptr);
/* Gives null if the connection has no receive CQ of its own. */
int rpma_conn_get_rcq(const struct rpma_conn* conn, struct rpma_cq** rcq_ptr);

/* Readable while an event waits. */
int rpma_cq_get_fd(const struct rpma_cq* cq, int* fd);
/*
 * Waits for an event, after which there may be any number of completions, even none: take them all.
 * RPMA_E_NO_COMPLETION at a signal, or if the descriptor is non-blocking. RPMA_E_SHARED_CHANNEL if
 * it is shared.
 */
int rpma_cq_wait(struct rpma_cq* cq);
/* Never blocks: RPMA_E_NO_COMPLETION. num_entries_got may be null if num_entries is 1. */
int rpma_cq_get_wc(struct rpma_cq* cq, int num_entries, struct ibv_wc* wc, int* num_entries_got);

#define RPMA_W_WAIT_FOR_COMPLETION (1)

/*
 * As rpma_cq_get_fd and rpma_cq_wait, for a shared descriptor; otherwise RPMA_E_NOT_SHARED_CHNL.
 * The wait tells which CQ had the event. It ignores flags, and is_rcq may be null.
 */
int rpma_conn_get_compl_fd(const struct rpma_conn* conn, int* fd);
int rpma_conn_wait(struct rpma_conn* conn, int flags, struct rpma_cq** cq, bool* is_rcq);

/* The calls of mid-2021 that librpma 1.0 dropped */

enum rpma_op {
  RPMA_OP_READ,
  RPMA_OP_WRITE,
  RPMA_OP_FLUSH, /* Never reported: a flush shows as the read that it is, as it always did. */
  RPMA_OP_SEND,
  RPMA_OP_RECV,
  RPMA_OP_RECV_RDMA_WITH_IMM
};

struct rpma_completion {
  void* op_context;
  enum rpma_op op;
  uint32_t byte_len;
  enum ibv_wc_status op_status;
  unsigned flags; /* IBV_WC_WITH_IMM, or 0. */
  uint32_t imm;   /* In host byte order. */
};

/* As rpma_cq_get_wc, for one completion. */
int rpma_cq_get_completion(struct rpma_cq* cq, struct rpma_completion* cmpl);
/* rpma_cq_get_fd, rpma_cq_wait and rpma_cq_get_completion on the connection's main CQ. */
int rpma_conn_get_completion_fd(const struct rpma_conn* conn, int* fd);
int rpma_conn_completion_wait(struct rpma_conn* conn);
int rpma_conn_completion_get(struct rpma_conn* conn, struct rpma_completion* cmpl);
/* As rpma_atomic_write, from a region. */
int rpma_write_atomic(struct rpma_conn* conn, struct rpma_mr_remote* dst, size_t dst_offset,
                      const struct rpma_mr_local* src, size_t src_offset, int flags,
                      const void* op_context);

/* Logging */

enum rpma_log_level {
  RPMA_LOG_DISABLED = -1,
  RPMA_LOG_LEVEL_FATAL,
  RPMA_LOG_LEVEL_ERROR,
  RPMA_LOG_LEVEL_WARNING,
  RPMA_LOG_LEVEL_NOTICE,
  RPMA_LOG_LEVEL_INFO,
  RPMA_LOG_LEVEL_DEBUG
};

enum rpma_log_threshold {
  RPMA_LOG_THRESHOLD,     /* What reaches the log function. Warnings and worse at first. */
  RPMA_LOG_THRESHOLD_AUX, /* What the default function copies to stderr. Nothing at first. */
  RPMA_LOG_THRESHOLD_MAX
};

int rpma_log_set_threshold(enum rpma_log_threshold threshold, enum rpma_log_level level);
int rpma_log_get_threshold(enum rpma_log_threshold threshold, enum rpma_log_level* level);

/* Any thread may call it. The format is printf's, and ends the line. */
typedef void rpma_log_function(enum rpma_log_level level, const char* file_name, const int line_no,
                               const char* function_name, const char* message_format, ...);

/* The default function writes to syslog. */
#define RPMA_LOG_USE_DEFAULT_FUNCTION (NULL)

int rpma_log_set_function(rpma_log_function* log_function);

#ifdef __cplusplus
}
#endif

#endif
