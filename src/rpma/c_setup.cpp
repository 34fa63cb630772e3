// librpma.h: peers, regions, configurations and connections.
#include "rpma/c_layer.hpp"

using namespace hostverbs::internal;

namespace {

template <class Config>
int create(Config** config, ApiCall caller = {}) {
  return config ? guarded([&] { *config = new Config{}; }, caller) : RPMA_E_INVAL;
}

template <class Config, class Value>
int set_field(Config* config, std::atomic<Value> Config::*field, Value value) {
  if (!config) return RPMA_E_INVAL;
  config->*field = value;
  return 0;
}

template <class Config, class Value>
int get_field(const Config* config, std::atomic<Value> Config::*field, Value* value) {
  if (!config || !value) return RPMA_E_INVAL;
  *value = config->*field;
  return 0;
}

std::span<const std::byte> bytes_at(const void* data, size_t size) {
  return {static_cast<const std::byte*>(data), size};
}

template <size_t size>
int put(const std::array<std::byte, size>& bytes, void* out) {
  std::memcpy(out, bytes.data(), size);
  return 0;
}

ConnectionConfig config_of(const rpma_conn_cfg* given) {
  const rpma_conn_cfg defaults;
  const rpma_conn_cfg& cfg = given ? *given : defaults;
  const rpma_srq* srq = cfg.srq;
  return {.resolve_timeout = Timeout{cfg.timeout.load()},
          .sq_size = cfg.sq_size,
          .rq_size = cfg.rq_size,
          .cq_size = cfg.cq_size,
          .rcq_size = cfg.rcq_size,
          .shared_channel = cfg.shared_channel,
          .srq = srq ? &srq->queue : nullptr,
          .max_pieces = 1,
          // Signal a WR only where librpma's send queue would jam, so that a program that works
          // with librpma meets no extra event.
          .signal_interval = UINT32_MAX,
          // A librpma descriptor cannot say whether its target has FLUSH and ATOMIC WRITE.
          .native_verbs = false};
}

rpma_conn_req* request_for(Connection connection) {
  // NOLINTNEXTLINE(modernize-make-unique): clang 14 has no aggregates in parentheses.
  std::unique_ptr<rpma_conn> conn(new rpma_conn{std::move(connection)});
  return new rpma_conn_req{std::move(conn)};
}

rpma_conn_private_data private_data_of(const rpma_conn& conn) {
  const auto bytes = conn.connection.private_data();
  return {bytes.empty() ? nullptr : const_cast<std::byte*>(bytes.data()),
          static_cast<uint8_t>(bytes.size())};
}

rpma_cq* or_null(rpma_cq& cq) { return cq.queue ? &cq : nullptr; }

}  // namespace

// Devices and peers

int rpma_utils_get_ibv_context(const char* addr, rpma_util_ibv_context_type type,
                               ibv_context** ibv_ctx_ptr) {
  const bool local = number_of(type) == RPMA_UTIL_IBV_CONTEXT_LOCAL;
  if (!local && number_of(type) != RPMA_UTIL_IBV_CONTEXT_REMOTE) return RPMA_E_INVAL;
  return get(addr, ibv_ctx_ptr,
             [&](auto&) { return find_device(addr, local ? Side::kLocal : Side::kRemote); });
}

int rpma_utils_ibv_context_is_odp_capable(ibv_context* ibv_ctx, int* is_odp_capable) {
  return get(ibv_ctx, is_odp_capable, [](auto& it) { return supports_on_demand_paging(&it); });
}

int rpma_peer_new(ibv_context* ibv_ctx, rpma_peer** peer_ptr) {
  return get(ibv_ctx, peer_ptr, [](auto& it) { return new rpma_peer{Peer(&it)}; });
}

int rpma_peer_delete(rpma_peer** peer_ptr) { return destroy(peer_ptr); }

int rpma_peer_cfg_new(rpma_peer_cfg** pcfg_ptr) { return create(pcfg_ptr); }

int rpma_peer_cfg_delete(rpma_peer_cfg** pcfg_ptr) { return destroy(pcfg_ptr); }

int rpma_peer_cfg_set_direct_write_to_pmem(rpma_peer_cfg* pcfg, bool supported) {
  return set_field(pcfg, &rpma_peer_cfg::direct_write_to_pmem, supported);
}

int rpma_peer_cfg_get_direct_write_to_pmem(const rpma_peer_cfg* pcfg, bool* supported) {
  return get_field(pcfg, &rpma_peer_cfg::direct_write_to_pmem, supported);
}

int rpma_peer_cfg_get_descriptor_size(const rpma_peer_cfg* pcfg, size_t* desc_size) {
  return get(pcfg, desc_size, [](auto&) { return PeerConfig().descriptor().size(); });
}

int rpma_peer_cfg_get_descriptor(const rpma_peer_cfg* pcfg, void* desc) {
  if (!pcfg || !desc) return RPMA_E_INVAL;
  return put(PeerConfig{pcfg->direct_write_to_pmem}.descriptor(), desc);
}

int rpma_peer_cfg_from_descriptor(const void* desc, size_t desc_size, rpma_peer_cfg** pcfg_ptr) {
  if (!desc || !pcfg_ptr) return RPMA_E_INVAL;
  return guarded([&] {
    const auto config = PeerConfig::from_descriptor(bytes_at(desc, desc_size));
    *pcfg_ptr = new rpma_peer_cfg{config.direct_write_to_pmem};
  });
}

// Memory

int rpma_mr_reg(rpma_peer* peer, void* ptr, size_t size, int usage, rpma_mr_local** mr_ptr) {
  if (!ptr || usage < 0 || usage > UINT8_MAX) return RPMA_E_INVAL;
  return get(peer, mr_ptr, [&](auto& it) {
    const auto make = [&](bool writable) {
      LocalRegion region(it.peer, {static_cast<std::byte*>(ptr), size},
                         static_cast<Usage>(usage) | (writable ? Usage::kReceive : Usage::kNone));
      LocalSpan span = region.span();
      span.usage = span.usage | Usage::kSend | Usage::kWriteSource |
                   (writable ? Usage::kReadDestination : Usage::kNone);
      return new rpma_mr_local{std::move(region), span, static_cast<uint8_t>(usage)};
    };
    const bool written =
        usage & (RPMA_MR_USAGE_READ_DST | RPMA_MR_USAGE_WRITE_DST | RPMA_MR_USAGE_RECV);
    if (written || !(usage & RPMA_MR_USAGE_WRITE_SRC)) return make(written);
    // librpma asks for local write access for a write's source too. That may be read-only here.
    try {
      return make(true);
    } catch (const hostverbs::rpma::Error&) {
      return make(false);
    }
  });
}

int rpma_mr_dereg(rpma_mr_local** mr_ptr) { return destroy(mr_ptr); }

int rpma_mr_get_ptr(const rpma_mr_local* mr, void** ptr) {
  return get(mr, ptr, [](auto& it) { return it.region.bytes().data(); });
}

int rpma_mr_get_size(const rpma_mr_local* mr, size_t* size) {
  return get(mr, size, [](auto& it) { return it.region.bytes().size(); });
}

int rpma_mr_advise(rpma_mr_local* mr, size_t offset, size_t len, int advice, uint32_t flags) {
  if (!mr || advice < 0 || advice > IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT) return RPMA_E_INVAL;
  return guarded(
      [&] { mr->region.advise(offset, len, static_cast<ibv_advise_mr_advice>(advice), flags); });
}

int rpma_mr_get_descriptor_size(const rpma_mr_local* mr, size_t* desc_size) {
  return get(mr, desc_size, [](auto&) { return sizeof(Descriptor); });
}

int rpma_mr_get_descriptor(const rpma_mr_local* mr, void* desc) {
  if (!mr || !desc) return RPMA_E_INVAL;
  Descriptor bytes = mr->region.descriptor();
  bytes.back() = std::byte{mr->usage};
  return put(bytes, desc);
}

int rpma_mr_remote_from_descriptor(const void* desc, size_t desc_size, rpma_mr_remote** mr_ptr) {
  if (!desc || !mr_ptr) return RPMA_E_INVAL;
  return guarded([&] {
    RemoteRegion region = RemoteRegion::from_descriptor(bytes_at(desc, desc_size));
    RemoteSpan span = region.span();
    if (has(span.usage, Usage::kFlushVisible) || has(span.usage, Usage::kFlushPersistent))
      span.usage = span.usage | Usage::kReadSource;
    *mr_ptr = new rpma_mr_remote{std::move(region), span};
  });
}

int rpma_mr_remote_delete(rpma_mr_remote** mr_ptr) { return destroy(mr_ptr); }

int rpma_mr_remote_get_size(const rpma_mr_remote* mr, size_t* size) {
  return get(mr, size, [](auto& it) { return it.region.size(); });
}

int rpma_mr_remote_get_flush_type(const rpma_mr_remote* mr, int* flush_type) {
  return get(mr, flush_type, [](auto& it) {
    return static_cast<int>(it.region.span().usage) &
           (RPMA_MR_USAGE_FLUSH_TYPE_VISIBILITY | RPMA_MR_USAGE_FLUSH_TYPE_PERSISTENT);
  });
}

// Shared receive queues

int rpma_srq_cfg_new(rpma_srq_cfg** cfg_ptr) { return create(cfg_ptr); }

int rpma_srq_cfg_delete(rpma_srq_cfg** cfg_ptr) { return destroy(cfg_ptr); }

int rpma_srq_cfg_set_rq_size(rpma_srq_cfg* cfg, uint32_t rq_size) {
  return set_field(cfg, &rpma_srq_cfg::rq_size, rq_size);
}

int rpma_srq_cfg_get_rq_size(const rpma_srq_cfg* cfg, uint32_t* rq_size) {
  return get_field(cfg, &rpma_srq_cfg::rq_size, rq_size);
}

int rpma_srq_cfg_set_rcq_size(rpma_srq_cfg* cfg, uint32_t rcq_size) {
  return set_field(cfg, &rpma_srq_cfg::rcq_size, rcq_size);
}

int rpma_srq_cfg_get_rcq_size(const rpma_srq_cfg* cfg, uint32_t* rcq_size) {
  return get_field(cfg, &rpma_srq_cfg::rcq_size, rcq_size);
}

int rpma_srq_new(rpma_peer* peer, rpma_srq_cfg* cfg, rpma_srq** srq_ptr) {
  const rpma_srq_cfg defaults;
  const rpma_srq_cfg& sizes = cfg ? *cfg : defaults;
  return get(peer, srq_ptr, [&](auto& it) {
    return new rpma_srq{SharedReceiveQueue(it.peer, {sizes.rq_size, sizes.rcq_size, 1})};
  });
}

int rpma_srq_delete(rpma_srq** srq_ptr) { return destroy(srq_ptr); }

int rpma_srq_get_rcq(const rpma_srq* srq, rpma_cq** rcq_ptr) {
  return get(srq, rcq_ptr, [](auto& it) { return or_null(it.rcq); });
}

// The configuration of a connection

int rpma_conn_cfg_new(rpma_conn_cfg** cfg_ptr) { return create(cfg_ptr); }

int rpma_conn_cfg_delete(rpma_conn_cfg** cfg_ptr) { return destroy(cfg_ptr); }

int rpma_conn_cfg_set_timeout(rpma_conn_cfg* cfg, int timeout_ms) {
  return timeout_ms < 0 ? RPMA_E_INVAL : set_field(cfg, &rpma_conn_cfg::timeout, timeout_ms);
}

int rpma_conn_cfg_get_timeout(const rpma_conn_cfg* cfg, int* timeout_ms) {
  return get_field(cfg, &rpma_conn_cfg::timeout, timeout_ms);
}

int rpma_conn_cfg_set_sq_size(rpma_conn_cfg* cfg, uint32_t sq_size) {
  return set_field(cfg, &rpma_conn_cfg::sq_size, sq_size);
}

int rpma_conn_cfg_get_sq_size(const rpma_conn_cfg* cfg, uint32_t* sq_size) {
  return get_field(cfg, &rpma_conn_cfg::sq_size, sq_size);
}

int rpma_conn_cfg_set_rq_size(rpma_conn_cfg* cfg, uint32_t rq_size) {
  return set_field(cfg, &rpma_conn_cfg::rq_size, rq_size);
}

int rpma_conn_cfg_get_rq_size(const rpma_conn_cfg* cfg, uint32_t* rq_size) {
  return get_field(cfg, &rpma_conn_cfg::rq_size, rq_size);
}

int rpma_conn_cfg_set_cq_size(rpma_conn_cfg* cfg, uint32_t cq_size) {
  return set_field(cfg, &rpma_conn_cfg::cq_size, cq_size);
}

int rpma_conn_cfg_get_cq_size(const rpma_conn_cfg* cfg, uint32_t* cq_size) {
  return get_field(cfg, &rpma_conn_cfg::cq_size, cq_size);
}

int rpma_conn_cfg_set_rcq_size(rpma_conn_cfg* cfg, uint32_t rcq_size) {
  return set_field(cfg, &rpma_conn_cfg::rcq_size, rcq_size);
}

int rpma_conn_cfg_get_rcq_size(const rpma_conn_cfg* cfg, uint32_t* rcq_size) {
  return get_field(cfg, &rpma_conn_cfg::rcq_size, rcq_size);
}

int rpma_conn_cfg_set_compl_channel(rpma_conn_cfg* cfg, bool shared) {
  return set_field(cfg, &rpma_conn_cfg::shared_channel, shared);
}

int rpma_conn_cfg_get_compl_channel(const rpma_conn_cfg* cfg, bool* shared) {
  return get_field(cfg, &rpma_conn_cfg::shared_channel, shared);
}

int rpma_conn_cfg_set_srq(rpma_conn_cfg* cfg, rpma_srq* srq) {
  return srq ? set_field(cfg, &rpma_conn_cfg::srq, srq) : RPMA_E_INVAL;
}

int rpma_conn_cfg_get_srq(const rpma_conn_cfg* cfg, rpma_srq** srq_ptr) {
  return get_field(cfg, &rpma_conn_cfg::srq, srq_ptr);
}

// Connecting and listening

int rpma_ep_listen(rpma_peer* peer, const char* addr, const char* port, rpma_ep** ep_ptr) {
  if (!addr || !port) return RPMA_E_INVAL;
  const int code =
      get(peer, ep_ptr, [&](auto& it) { return new rpma_ep{Listener(it.peer, addr, port)}; });
  if (code == 0) log(RPMA_LOG_LEVEL_NOTICE, "listening");
  return code;
}

int rpma_ep_shutdown(rpma_ep** ep_ptr) { return destroy(ep_ptr); }

int rpma_ep_get_fd(const rpma_ep* ep, int* fd) {
  return get(ep, fd, [](auto& it) { return it.listener.fd(); });
}

int rpma_ep_next_conn_req(rpma_ep* ep, const rpma_conn_cfg* cfg, rpma_conn_req** req_ptr) {
  if (!ep || !req_ptr) return RPMA_E_INVAL;
  return guarded([&] {
    auto connection = ep->listener.next(config_of(cfg), kOneEvent);
    if (!connection) return RPMA_E_NO_EVENT;
    *req_ptr = request_for(std::move(*connection));
    return 0;
  });
}

int rpma_conn_req_new(rpma_peer* peer, const char* addr, const char* port, const rpma_conn_cfg* cfg,
                      rpma_conn_req** req_ptr) {
  if (!addr || !port) return RPMA_E_INVAL;
  return get(peer, req_ptr, [&](auto& it) {
    return request_for(Connection(it.peer, addr, port, config_of(cfg)));
  });
}

int rpma_conn_req_delete(rpma_conn_req** req_ptr) { return destroy(req_ptr); }

int rpma_conn_req_get_private_data(const rpma_conn_req* req, rpma_conn_private_data* pdata) {
  return get(req, pdata, [](auto& it) { return private_data_of(*it.conn); });
}

int rpma_conn_req_connect(rpma_conn_req** req_ptr, const rpma_conn_private_data* pdata,
                          rpma_conn** conn_ptr) {
  if (!req_ptr || !*req_ptr) return RPMA_E_INVAL;
  const std::unique_ptr<rpma_conn_req> req(std::exchange(*req_ptr, nullptr));
  if (!conn_ptr || (pdata && (!pdata->ptr || pdata->len == 0))) return RPMA_E_INVAL;
  return guarded([&] {
    req->conn->connection.start(pdata ? bytes_at(pdata->ptr, pdata->len) : bytes_at(nullptr, 0));
    *conn_ptr = req->conn.release();
  });
}

// Connections

int rpma_conn_next_event(rpma_conn* conn, rpma_conn_event* event) {
  static_assert(static_cast<int>(Event::kEstablished) == RPMA_CONN_ESTABLISHED &&
                static_cast<int>(Event::kUnreachable) == RPMA_CONN_UNREACHABLE);
  if (!conn || !event) return RPMA_E_INVAL;
  const int code = guarded([&] {
    const auto next = conn->connection.next_event(kOneEvent);
    if (!next) return RPMA_E_NO_EVENT;
    *event = static_cast<rpma_conn_event>(*next);
    return 0;
  });
  if (code == 0) log(RPMA_LOG_LEVEL_NOTICE, rpma_utils_conn_event_2str(*event));
  return code;
}

int rpma_conn_get_event_fd(const rpma_conn* conn, int* fd) {
  return get(conn, fd, [](auto& it) { return it.connection.event_fd(); });
}

int rpma_conn_get_private_data(const rpma_conn* conn, rpma_conn_private_data* pdata) {
  return get(conn, pdata, private_data_of);
}

int rpma_conn_get_qp_num(const rpma_conn* conn, uint32_t* qp_num) {
  return get(conn, qp_num, [](auto& it) { return it.connection.qp_number(); });
}

int rpma_conn_get_cq(const rpma_conn* conn, rpma_cq** cq_ptr) {
  return get(conn, cq_ptr, [](auto& it) { return &it.cq; });
}

int rpma_conn_get_rcq(const rpma_conn* conn, rpma_cq** rcq_ptr) {
  return get(conn, rcq_ptr, [](auto& it) { return or_null(it.rcq); });
}

int rpma_conn_apply_remote_peer_cfg(rpma_conn* conn, const rpma_peer_cfg* pcfg) {
  if (!conn || !pcfg) return RPMA_E_INVAL;
  conn->connection.apply({pcfg->direct_write_to_pmem});
  return 0;
}

int rpma_conn_disconnect(rpma_conn* conn) {
  return conn ? guarded([&] { conn->connection.disconnect(); }) : RPMA_E_INVAL;
}

int rpma_conn_delete(rpma_conn** conn_ptr) { return destroy(conn_ptr); }
