// librpma.h: operations and completions. Those that programs call in a loop are flattened, so that
// the two layers cost as much as one.
#include "rpma/c_layer.hpp"

using namespace hostverbs::internal;

namespace {

// A null region stands for an empty one.
template <class Handle>
auto span_of(const Handle* mr, size_t offset, size_t length) {
  return (mr ? mr->span : decltype(mr->span){}).subspan(offset, length);
}

uint64_t context_of(const void* op_context) { return reinterpret_cast<uintptr_t>(op_context); }

int code_of(Posted posted) { return posted ? 0 : RPMA_E_AGAIN; }

// `operation` takes the connection and the options.
template <class Post>
int post(rpma_conn* conn, int flags, const void* op_context, Post operation, ApiCall caller = {}) {
  if (!conn || flags == 0) return RPMA_E_INVAL;
  const bool always = flags & (RPMA_F_COMPLETION_ALWAYS & ~RPMA_F_COMPLETION_ON_ERROR);
  const Options options{context_of(op_context), always ? Report::kAlways : Report::kOnError};
  return guarded([&] { return code_of(operation(conn->connection, options)); }, caller);
}

rpma_op op_of(Operation operation) {
  switch (operation) {
    case Operation::kWrite:
    case Operation::kAtomicWrite:
      return RPMA_OP_WRITE;
    case Operation::kSend:
      return RPMA_OP_SEND;
    case Operation::kReceive:
      return RPMA_OP_RECV;
    case Operation::kReceiveWrite:
      return RPMA_OP_RECV_RDMA_WITH_IMM;
    default:
      return RPMA_OP_READ;
  }
}

}  // namespace

// Operations

[[gnu::flatten]] int rpma_read(rpma_conn* conn, rpma_mr_local* dst, size_t dst_offset,
                               const rpma_mr_remote* src, size_t src_offset, size_t len, int flags,
                               const void* op_context) {
  if (!dst != !src) return RPMA_E_INVAL;
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.read(span_of(dst, dst_offset, len), span_of(src, src_offset, len), options);
  });
}

[[gnu::flatten]] int rpma_write(rpma_conn* conn, rpma_mr_remote* dst, size_t dst_offset,
                                const rpma_mr_local* src, size_t src_offset, size_t len, int flags,
                                const void* op_context) {
  if (!dst != !src) return RPMA_E_INVAL;
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.write(span_of(dst, dst_offset, len), span_of(src, src_offset, len), options);
  });
}

int rpma_write_with_imm(rpma_conn* conn, rpma_mr_remote* dst, size_t dst_offset,
                        const rpma_mr_local* src, size_t src_offset, size_t len, int flags,
                        uint32_t imm, const void* op_context) {
  if (!dst != !src) return RPMA_E_INVAL;
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.write_with_immediate(span_of(dst, dst_offset, len),
                                           span_of(src, src_offset, len), imm, options);
  });
}

[[gnu::flatten]] int rpma_send(rpma_conn* conn, const rpma_mr_local* src, size_t offset, size_t len,
                               int flags, const void* op_context) {
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.send(span_of(src, offset, len), options);
  });
}

int rpma_send_with_imm(rpma_conn* conn, const rpma_mr_local* src, size_t offset, size_t len,
                       int flags, uint32_t imm, const void* op_context) {
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.send_with_immediate(span_of(src, offset, len), imm, options);
  });
}

[[gnu::flatten]] int rpma_recv(rpma_conn* conn, rpma_mr_local* dst, size_t offset, size_t len,
                               const void* op_context) {
  if (!conn) return RPMA_E_INVAL;
  return guarded([&] {
    return code_of(conn->connection.receive(span_of(dst, offset, len), context_of(op_context)));
  });
}

int rpma_conn_req_recv(rpma_conn_req* req, rpma_mr_local* dst, size_t offset, size_t len,
                       const void* op_context) {
  return req && dst ? rpma_recv(req->conn.get(), dst, offset, len, op_context) : RPMA_E_INVAL;
}

int rpma_srq_recv(rpma_srq* srq, rpma_mr_local* dst, size_t offset, size_t len,
                  const void* op_context) {
  if (!srq) return RPMA_E_INVAL;
  return guarded([&] {
    return code_of(srq->queue.receive(span_of(dst, offset, len), context_of(op_context)));
  });
}

[[gnu::flatten]] int rpma_atomic_write(rpma_conn* conn, rpma_mr_remote* dst, size_t dst_offset,
                                       const char src[8], int flags, const void* op_context) {
  if (!src) return RPMA_E_INVAL;
  uint64_t value = 0;
  std::memcpy(&value, src, sizeof value);
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.atomic_write(span_of(dst, dst_offset, sizeof value), value, options);
  });
}

int rpma_write_atomic(rpma_conn* conn, rpma_mr_remote* dst, size_t dst_offset,
                      const rpma_mr_local* src, size_t src_offset, int flags,
                      const void* op_context) {
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    return connection.atomic_write(span_of(dst, dst_offset, sizeof(uint64_t)),
                                   span_of(src, src_offset, sizeof(uint64_t)), options);
  });
}

int rpma_flush(rpma_conn* conn, rpma_mr_remote* dst, size_t dst_offset, size_t len,
               rpma_flush_type type, int flags, const void* op_context) {
  const bool persistent = number_of(type) == RPMA_FLUSH_TYPE_PERSISTENT;
  if (!dst || (!persistent && number_of(type) != RPMA_FLUSH_TYPE_VISIBILITY)) return RPMA_E_INVAL;
  return post(conn, flags, op_context, [&](Connection& connection, Options options) {
    RemoteSpan range = span_of(dst, dst_offset, len);
    // In librpma a flush covers all earlier writes, whatever its length.
    if (len == 0) range = dst->span;
    return connection.flush(range, persistent ? Flush::kPersistent : Flush::kVisible, options);
  });
}

// Completions

int rpma_cq_get_fd(const rpma_cq* cq, int* fd) {
  return get(cq, fd, [](auto& it) { return it.queue.fd(); });
}

int rpma_cq_wait(rpma_cq* cq) {
  if (!cq) return RPMA_E_INVAL;
  return guarded([&] { return cq->queue.wait(kOneEvent) ? 0 : RPMA_E_NO_COMPLETION; });
}

[[gnu::flatten]] int rpma_cq_get_wc(rpma_cq* cq, int num_entries, ibv_wc* wc,
                                    int* num_entries_got) {
  if (!cq || !wc || num_entries < 1 || (num_entries > 1 && !num_entries_got)) return RPMA_E_INVAL;
  return guarded([&] {
    const size_t count = cq->queue.poll(std::span(wc, num_entries));
    if (count == 0) return RPMA_E_NO_COMPLETION;
    if (num_entries_got) *num_entries_got = static_cast<int>(count);
    return 0;
  });
}

int rpma_conn_get_compl_fd(const rpma_conn* conn, int* fd) {
  return get(conn, fd, [](auto& it) { return it.connection.completion_fd(); });
}

int rpma_conn_wait(rpma_conn* conn, int /*flags*/, rpma_cq** cq, bool* is_rcq) {
  if (!conn || !cq) return RPMA_E_INVAL;
  return guarded([&] {
    const Ready ready = conn->connection.wait(kOneEvent);
    if (ready == Ready::kNone) return RPMA_E_NO_COMPLETION;
    *cq = ready == Ready::kCq ? &conn->cq : &conn->rcq;
    if (is_rcq) *is_rcq = ready == Ready::kReceiveCq;
    return 0;
  });
}

int rpma_cq_get_completion(rpma_cq* cq, rpma_completion* cmpl) {
  if (!cq || !cmpl) return RPMA_E_INVAL;
  return guarded([&] {
    const auto completion = cq->queue.poll();
    if (!completion) return RPMA_E_NO_COMPLETION;
    *cmpl = {.op_context = reinterpret_cast<void*>(completion->context),
             .op = op_of(completion->operation),
             .byte_len = completion->length,
             .op_status = completion->status,
             .flags = completion->immediate ? unsigned{IBV_WC_WITH_IMM} : 0,
             .imm = completion->immediate.value_or(0)};
    return 0;
  });
}

int rpma_conn_get_completion_fd(const rpma_conn* conn, int* fd) {
  return conn ? rpma_cq_get_fd(&conn->cq, fd) : RPMA_E_INVAL;
}

int rpma_conn_completion_wait(rpma_conn* conn) {
  return conn ? rpma_cq_wait(&conn->cq) : RPMA_E_INVAL;
}

int rpma_conn_completion_get(rpma_conn* conn, rpma_completion* cmpl) {
  return conn ? rpma_cq_get_completion(&conn->cq, cmpl) : RPMA_E_INVAL;
}
