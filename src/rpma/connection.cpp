// Making, starting and ending connections.
#include <endian.h>

#include "base/newer_verbs.hpp"
#include "rpma/link.hpp"

namespace hostverbs::internal {
namespace {

namespace newer = hv::newer;

// An event of librdmacm, after its acknowledgement.
struct CmEvent {
  rdma_cm_event_type type;
  rdma_cm_id* id;
  PrivateData data;
  int error;  // From rdma_ack_cm_event. The caller may have an id to take over before it fails.
};

std::optional<CmEvent> read_event(rdma_event_channel* channel) {
  rdma_cm_event* event = nullptr;
  if (rdma_get_cm_event(channel, &event) != 0) {
    if (nothing_to_read()) return std::nullopt;
    fail_call("rdma_get_cm_event", errno);
  }
  CmEvent copy{.type = event->event, .id = event->id};
  if (const auto* data = static_cast<const std::byte*>(event->param.conn.private_data)) {
    copy.data.size = event->param.conn.private_data_len;
    std::copy_n(data, copy.data.size, copy.data.bytes.begin());
  }
  copy.error = cause_of(rdma_ack_cm_event(event));
  return copy;
}

void validate(const ConnectionConfig& config) {
  if (config.srq && Access::share(*config.srq)->rcq && config.shared_channel) {
    fail(Errc::kInvalid, "the CQ of a shared receive queue cannot share a connection's descriptor");
  }
  if (config.srq && config.flush_requests != FlushRequests::kNone) {
    fail(Errc::kInvalid, "flush requests need the connection's own receive queue");
  }
}

uint32_t send_depth(const ConnectionConfig& config) { return std::max(config.sq_size, 1U); }

}  // namespace

Endpoint::~Endpoint() {
  if (id_ && passive_ && !started_) Teardown::note(rdma_reject(get(), nullptr, 0), "rdma_reject");
}

void Endpoint::separate() {
  events_ = own(rdma_create_event_channel(), "rdma_create_event_channel");
  check(rdma_migrate_id(get(), events_.get()), "rdma_migrate_id");
}

void Endpoint::start(std::span<const std::byte> private_data) {
  if (started_) fail(Errc::kInvalid, "the connection has been started already");
  if (private_data.size() > UINT8_MAX) fail(Errc::kInvalid, "the private data is too long");
  constexpr uint8_t kMostRetries = 7;  // As rnr_retry_count, this means for ever.
  rdma_conn_param parameters{.private_data = private_data.empty() ? nullptr : private_data.data(),
                             .private_data_len = static_cast<uint8_t>(private_data.size()),
                             .responder_resources = RDMA_MAX_RESP_RES,
                             .initiator_depth = RDMA_MAX_INIT_DEPTH,
                             .flow_control = 1,
                             .retry_count = kMostRetries,
                             .rnr_retry_count = kMostRetries};
  if (passive_) {
    check(rdma_accept(get(), &parameters), "rdma_accept");
  } else {
    check(rdma_connect(get(), &parameters), "rdma_connect");
  }
  started_ = true;
}

Link::Link(std::shared_ptr<Domain> domain, Endpoint endpoint, const ConnectionConfig& config,
           const PrivateData& received)
    : domain_(std::move(domain)),
      srq_(config.srq ? Access::share(*config.srq) : nullptr),
      endpoint_(std::move(endpoint)),
      max_pieces_(Domain::pieces(config.max_pieces, domain_->attributes.orig_attr.max_sge)),
      flush_requests_(config.flush_requests),
      received_(received) {
  endpoint_.separate();
  scratch_ = std::make_unique<Scratch>();
  scratch_mr_ = own(ibv_reg_mr(domain_->pd.get(), scratch_.get(), offsetof(Scratch, sink) + 1,
                               domain_->read_destination_access()),
                    "ibv_reg_mr");
  create_cqs(config);
  create_qp(config);
  slots_ = &cq_->slots();
  slots_->resize(send_depth(config), config.signal_interval);
  if (flush_requests_ == FlushRequests::kAnswer) expect_message();
  if (flush_requests_ == FlushRequests::kSend) cq_->take_replies(qp_, rcq_);
}

// The caller may keep the CQ after the connection has gone.
Link::~Link() {
  if (flush_requests_ == FlushRequests::kSend) cq_->forget_requests();
}

void Link::create_cqs(const ConnectionConfig& config) {
  const bool requests = flush_requests_ != FlushRequests::kNone;
  const bool srq_has_cq = srq_ && srq_->rcq;
  const uint32_t rcq_size = requests ? 1 : srq_has_cq ? 0 : config.rcq_size;
  // When a connection fails, everything that is posted completes at once.
  uint64_t most = send_depth(config);
  if (rcq_size == 0 && !srq_has_cq) most += srq_ ? srq_->size : config.rq_size;

  auto channel = std::make_shared<CompChannel>(domain_, config.shared_channel);
  cq_ = std::make_shared<Cq>(channel, std::max<uint64_t>(config.cq_size, most));
  if (rcq_size == 0) return;
  // A reply must wake whoever waits for the flush. A request must wake only next_event.
  const bool share = requests ? flush_requests_ == FlushRequests::kSend : config.shared_channel;
  if (!share) channel = std::make_shared<CompChannel>(domain_, false);
  rcq_ = std::make_shared<Cq>(std::move(channel), rcq_size);
}

void Link::create_qp(const ConnectionConfig& config) {
  const Cq& receives = srq_ && srq_->rcq ? *srq_->rcq : rcq_ ? *rcq_ : *cq_;
  const ibv_qp_init_attr_ex plain{
      .send_cq = cq_->get(),
      .recv_cq = receives.get(),
      .srq = srq_ ? srq_->srq.get() : nullptr,
      .cap = {.max_send_wr = send_depth(config),
              .max_recv_wr = flush_requests_ == FlushRequests::kNone ? config.rq_size : 1,
              .max_send_sge = max_pieces_,
              .max_recv_sge = max_pieces_,
              .max_inline_data = sizeof(uint64_t)},
      .qp_type = IBV_QPT_RC,
      .comp_mask = IBV_QP_INIT_ATTR_PD,
      .pd = domain_->pd.get()};

  ibv_qp_init_attr_ex attributes = plain;
  const auto want = [&](uint64_t capability, uint64_t operation, Usage verb) {
    if (!config.native_verbs || !domain_->can(capability)) return;
    attributes.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attributes.send_ops_flags |= operation;
    native_verbs_ = native_verbs_ | verb;
  };
  want(newer::kDeviceFlushGlobal, newer::kQpExWithFlush, kNativeFlushVisible);
  want(newer::kDeviceFlushPersistent, newer::kQpExWithFlush, kNativeFlushPersistent);
  want(newer::kDeviceAtomicWrite, IBV_QP_EX_WITH_ATOMIC_WRITE, kNativeAtomicWrite);

  rdma_cm_id* id = endpoint_.get();
  int result = rdma_create_qp_ex(id, &attributes);
  // The kernel reports the capabilities, and an older provider may not know them.
  if (result != 0 && native_verbs_ != Usage::kNone && (errno == EOPNOTSUPP || errno == EINVAL)) {
    native_verbs_ = Usage::kNone;
    result = rdma_create_qp_ex(id, &(attributes = plain));
  }
  check(result, "rdma_create_qp_ex");
  qp_owner_.reset(id);
  qp_ = id->qp;
  if (native_verbs_ != Usage::kNone) native_ = ibv_qp_to_qp_ex(qp_);
  if (!native_) native_verbs_ = Usage::kNone;
}

std::optional<Event> Link::take_event() {
  const auto event = read_event(endpoint_.get()->channel);
  if (!event) return std::nullopt;
  check(event->error, "rdma_ack_cm_event");
  switch (event->type) {
    case RDMA_CM_EVENT_ESTABLISHED:
      if (!endpoint_.passive()) received_ = event->data;
      return Event::kEstablished;
    case RDMA_CM_EVENT_DISCONNECTED:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
      return Event::kClosed;
    case RDMA_CM_EVENT_CONNECT_ERROR:
    case RDMA_CM_EVENT_DEVICE_REMOVAL:
      return Event::kLost;
    case RDMA_CM_EVENT_REJECTED:
      return Event::kRejected;
    case RDMA_CM_EVENT_UNREACHABLE:
      return Event::kUnreachable;
    default:
      return std::nullopt;
  }
}

std::optional<Event> Link::next_event(Timeout timeout) {
  const bool answering = flush_requests_ == FlushRequests::kAnswer;
  const Deadline deadline(timeout);
  do {
    // Room for a reply shows only on the main CQ's descriptor, whose events are the caller's.
    const bool retry = unsent_reply_.has_value();
    std::array<pollfd, 2> fds{{{endpoint_.get()->channel->fd, POLLIN},
                               {answering && !retry ? rcq_->channel()->fd() : -1, POLLIN}}};
    deadline.sleep({fds.data(), answering ? 2U : 1U}, retry ? Timeout{1} : kForever);
    if (retry || fds[1].revents != 0) answer_request();
    if (fds[0].revents == 0) continue;
    if (const auto event = take_event()) return event;
  } while (!deadline.passed());
  return std::nullopt;
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

Connection::Connection(const Peer& peer, const std::string& address, const std::string& port,
                       const ConnectionConfig& config) {
  const auto& domain = Access::share(peer);
  validate(config);
  Endpoint endpoint(routed_id(address, port.c_str(), config.resolve_timeout), false);
  state_ = std::make_shared<Link>(domain, std::move(endpoint), config, PrivateData{});
}

void Connection::start(std::span<const std::byte> private_data) {
  state().endpoint_.start(private_data);
}

void Connection::establish(std::span<const std::byte> private_data, Timeout timeout) {
  start(private_data);
  const auto event = next_event(timeout);
  if (event == Event::kEstablished) return;
  const int cause = !event                         ? ETIMEDOUT
                    : event == Event::kRejected    ? ECONNREFUSED
                    : event == Event::kUnreachable ? EHOSTUNREACH
                                                   : ECONNRESET;
  fail_call("connecting", cause, Errc::kNotConnected);
}

void Connection::disconnect() {
  check(rdma_disconnect(state().endpoint_.get()), "rdma_disconnect");
}

std::optional<Event> Connection::next_event(Timeout timeout) { return state().next_event(timeout); }

int Connection::event_fd() const { return state().endpoint_.get()->channel->fd; }

int Connection::flush_request_fd() const {
  const Link& link = state();
  return link.flush_requests_ == FlushRequests::kAnswer ? link.rcq_->channel()->fd() : -1;
}

std::span<const std::byte> Connection::private_data() const {
  return {state().received_.bytes.data(), state().received_.size};
}

uint32_t Connection::qp_number() const { return state().qp_->qp_num; }

CompletionQueue Connection::cq() const { return Access::wrap<CompletionQueue>(state().cq_); }

CompletionQueue Connection::receive_cq() const {
  if (state().flush_requests_ != FlushRequests::kNone) return {};
  return Access::wrap<CompletionQueue>(state().rcq_);
}

int Connection::completion_fd() const {
  const CompChannel& channel = *state().cq_->channel();
  if (!channel.shared()) fail(Errc::kUnsharedChannel, "each CQ has a descriptor of its own");
  return channel.fd();
}

Ready Connection::wait(Timeout timeout) {
  static_cast<void>(completion_fd());
  const Link& link = state();
  CompChannel& channel = *link.cq_->channel();
  Cq* receives = link.flush_requests_ == FlushRequests::kNone ? link.rcq_.get() : nullptr;
  if (timeout == kOneEvent) {
    const Cq* cq = channel.take_event();
    return !cq ? Ready::kNone : cq == receives ? Ready::kReceiveCq : Ready::kCq;
  }
  // Sends first: they come only as fast as the caller posts, and so cannot starve the receives.
  Ready ready = Ready::kNone;
  channel.wait(timeout, [&] {
    if (link.cq_->has_completion()) {
      ready = Ready::kCq;
    } else if (receives && receives->has_completion()) {
      ready = Ready::kReceiveCq;
    }
    return ready != Ready::kNone;
  });
  return ready;
}

Listener::Listener(const Peer& peer, const std::string& address, const std::string& port) {
  auto state = std::make_shared<Port>();
  state->domain = Access::share(peer);
  state->events = own(rdma_create_event_channel(), "rdma_create_event_channel");
  state->id = bound_id(state->events.get(), address, port.c_str());
  check(rdma_listen(state->id.get(), 0), "rdma_listen");
  state_ = std::move(state);
}

std::optional<Connection> Listener::next(const ConnectionConfig& config, Timeout timeout) {
  const Port& port = state();
  validate(config);
  const Deadline deadline(timeout);
  do {
    if (!deadline.readable(fd())) continue;
    const auto event = read_event(port.events.get());
    if (!event) continue;
    if (event->type == RDMA_CM_EVENT_DEVICE_REMOVAL) fail_call("listening", ENODEV);
    if (event->type != RDMA_CM_EVENT_CONNECT_REQUEST) continue;
    Endpoint endpoint(Owned<rdma_cm_id>(event->id), true);
    check(event->error, "rdma_ack_cm_event");
    return Access::wrap<Connection>(
        std::make_shared<Link>(port.domain, std::move(endpoint), config, event->data));
  } while (!deadline.passed());
  return std::nullopt;
}

uint16_t Listener::port() const { return be16toh(rdma_get_src_port(state().id.get())); }

int Listener::fd() const { return state().events->fd; }

}  // namespace hostverbs::rpma
