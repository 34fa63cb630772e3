// The connecting half of cm::Id: it turns rdma_conn_param into messages, and messages into events.
#include <bit>
#include <cstring>

#include "cm/id.hpp"
#include "os/random.hpp"

namespace hv::cm {
namespace {

uint8_t at_most(unsigned value, unsigned most) {
  return static_cast<uint8_t>(std::min(value, most));
}

size_t user_data_start(Kind kind) { return is_request(kind) ? IpHeader::kSize : 0; }

Message with_user_data(Kind kind, const void* data, size_t size) {
  Message message{.kind = kind};
  if (!data) return message;  // librdmacm ignores the length of null private data.
  const size_t start = user_data_start(kind);
  require_at_most("private_data_len", size, private_data_size(kind) - start);
  std::memcpy(&message.private_data[start], data, size);
  return message;
}

// Fills in the fields that a REQ and a REP have in common.
void describe_qp(Message& message, const verbs::Device& device, const rdma_conn_param& parameters,
                 uint32_t psn) {
  message.guid = be64toh(device.info.guid);
  message.qpn = parameters.qp_num & kQpnMask;
  message.psn = psn;
  message.responder_resources = parameters.responder_resources;
  message.initiator_depth = parameters.initiator_depth;
  message.flow_control = parameters.flow_control != 0;
  message.rnr_retry_count = at_most(parameters.rnr_retry_count, 7);
  message.srq = parameters.srq != 0;
}

uint32_t random_psn() { return os::random_bits() & kPsnMask; }

}  // namespace

void Id::refuse_state() const {
  using State = Connection::State;
  const State state = comm_ ? comm_->connection.state() : State::kIdle;
  // The peer may have ended the connection before the program could know, so this is not reported
  // as the program's mistake.
  if (state >= State::kDreqSent) refuse(EINVAL, {Reason::kPeerMissing, "the id's connection"});
  constexpr std::array kPhrases{
      "an id that has no connection",     "an id that awaits its peer's answer",
      "an id that awaits rdma_establish", "an id that awaits rdma_accept or rdma_reject",
      "an id that has accepted already",  "an id whose connection is established"};
  refuse(EINVAL, {Reason::kWrongState, kPhrases.at(static_cast<size_t>(state))});
}

template <class Step>
void Id::advance(Step step) {
  if (!comm_ || !manager.advance(*comm_, step)) refuse_state();
}

void Id::connect(const rdma_conn_param& parameters) {
  require_stage(Stage::kRouteResolved);
  if (comm_) refuse(EINVAL, {Reason::kWrongState, "an id that has connected before"});
  Message request = with_user_data(datagram() ? Kind::kSidrReq : Kind::kReq,
                                   parameters.private_data, parameters.private_data_len);
  const auto ours = std::bit_cast<os::Address>(path_.sgid);
  const auto theirs = std::bit_cast<os::Address>(path_.dgid);
  IpHeader{ours, theirs, os::port_of(&route.addr.src_addr)}.write_to(request);
  request.service_id = service_id(static_cast<uint16_t>(ps), os::port_of(&route.addr.dst_addr));
  if (!datagram()) {
    describe_qp(request, *device_, parameters, terms_.receive_psn = random_psn());
    request.transport = qp_type == IBV_QPT_UC;
    request.retry_count = terms_.retry_count = at_most(parameters.retry_count, 7);
    request.mtu = path_.mtu;
    request.ack_timeout = ack_timeout();
    request.sender_gid = ours;
    request.receiver_gid = theirs;
    request.flow_label = be32toh(path_.flow_label);
    request.traffic_class = tos_;
    request.hop_limit = path_.hop_limit;
  }
  const bool by_wire = manager.driver.router().uses_wire(theirs);
  comm_ = &manager.open(*this, {by_wire ? verbs::MadPeer::kAnotherHost : 0, ours, theirs});
  advance(
      [&](Connection& connection, os::Instant now) { return connection.connect(request, now); });
}

std::optional<Verdict> Id::objection_to(const Message& request) const {
  const std::optional<IpHeader> header = IpHeader::of(request);
  if (!header || datagram() != (request.kind == Kind::kSidrReq) ||
      request.service_id != service_id(claim_->service.space, claim_->service.port) ||
      (one_family_ && header->destination.is_v4() != claim_->service.address.is_v4())) {
    return kInvalidServiceId;
  }
  if (datagram()) return std::nullopt;
  if (request.transport != (qp_type == IBV_QPT_UC)) return kInvalidTransport;
  if (request.mtu < IBV_MTU_256 || request.mtu > kLargestMtu) return kInvalidMtu;
  return std::nullopt;
}

Id& Id::spawn(verbs::Device& device, Manager::Communication& comm, const Message& request) {
  std::unique_ptr<Id> made(new Id(*this));
  Id& child = *made;
  const IpHeader header = IpHeader::of(request).value_or(IpHeader{});
  rdma_addr& addresses = child.route.addr;
  const os::InterfaceAddress here = manager.driver.devices.host.interface_of(comm.peer.ours);
  addresses.src_storage = here.name_of(header.destination, claim_->service.port);
  addresses.dst_storage = here.name_of(header.source, header.source_port);
  // The path leads to the address that the request came from, not to the address that its header
  // claims.
  child.attach(device, comm.peer.ours);
  addresses.addr.ibaddr.dgid = std::bit_cast<ibv_gid>(comm.peer.theirs);
  if (child.tos_ == 0) child.tos_ = request.traffic_class;
  child.set_path(datagram() ? device.port.mtu() : static_cast<ibv_mtu>(request.mtu),
                 request.flow_label);
  if (!datagram()) {
    if (!child.ack_timeout_) child.ack_timeout_ = request.ack_timeout;
    child.terms_.retry_count = request.retry_count;
    child.terms_.receive_psn = random_psn();
  }
  unclaimed_.emplace(&child, std::move(made));
  child.comm_ = &comm;
  return child;
}

void Id::agree(const Message& peer) {
  terms_.peer_qpn = peer.qpn;
  terms_.send_psn = peer.psn;
  terms_.responder_resources = at_most(peer.initiator_depth, max_depth());
  terms_.initiator_depth = at_most(peer.responder_resources, max_depth());
  terms_.rnr_retry_count = peer.rnr_retry_count;
  terms_.known = true;
}

rdma_conn_param Id::offer() const {
  return {.responder_resources = terms_.known ? terms_.responder_resources : max_depth(),
          .initiator_depth = terms_.known ? terms_.initiator_depth : max_depth(),
          .retry_count = 7,
          .rnr_retry_count = 7};
}

void Id::check_accept(const rdma_conn_param& parameters) const {
  with_user_data(datagram() ? Kind::kSidrRep : Kind::kRep, parameters.private_data,
                 parameters.private_data_len);
  const auto state = comm_ ? comm_->connection.state() : Connection::State::kIdle;
  if (state != Connection::State::kReqRcvd && state != Connection::State::kRepRcvd) refuse_state();
}

void Id::accept(const rdma_conn_param& parameters) {
  // On the active side rdma_accept acts as rdma_establish, as in Linux.
  if (comm_ && comm_->connection.state() == Connection::State::kRepRcvd) return establish();
  if (!device_) refuse_state();
  Message reply = with_user_data(datagram() ? Kind::kSidrRep : Kind::kRep, parameters.private_data,
                                 parameters.private_data_len);
  if (datagram()) {
    reply.qpn = parameters.qp_num & kQpnMask;
    reply.qkey = RDMA_UDP_QKEY;
    reply.service_id = service_id(static_cast<uint16_t>(ps), os::port_of(&route.addr.src_addr));
  } else {
    describe_qp(reply, *device_, parameters, terms_.receive_psn);
  }
  advance([&](Connection& connection, os::Instant now) { return connection.accept(reply, now); });
  asked_through_.reset();
  terms_.responder_resources = parameters.responder_resources;
  terms_.initiator_depth = parameters.initiator_depth;
}

void Id::reject(const void* data, size_t size, Verdict verdict) {
  Message refusal = with_user_data(datagram() ? Kind::kSidrRep : Kind::kRej, data, size);
  refusal.verdict = datagram() ? kSidrRejected : verdict;
  advance([&](Connection& connection, os::Instant now) { return connection.reject(refusal, now); });
  // A REP that the program has yet to fetch must no longer take the QP to RTS.
  terms_.known = false;
  asked_through_.reset();
}

void Id::establish() {
  advance([](Connection& connection, os::Instant) { return connection.establish(); });
}

void Id::notify(ibv_event_type arrived) {
  if (arrived != IBV_EVENT_COMM_EST) {
    refuse(EINVAL, {Reason::kBadValue, "event", arrived, IBV_EVENT_COMM_EST});
  }
  if (comm_ && comm_->connection.state() == Connection::State::kEstablished) {
    refuse(EISCONN, {Reason::kWrongState, "a connection that is established"});
  }
  advance([](Connection& connection, os::Instant now) { return connection.notify(now); });
}

// Linux's rdma_disconnect() requires only a device, and an id that listens or has connected.
bool Id::disconnect() {
  require_device();
  if (stage_ == Stage::kListening) return false;
  advance([](Connection& connection, os::Instant now) { return connection.disconnect(now); });
  return !datagram();
}

void Id::report(rdma_cm_event_type type, int status, const Message* cause) {
  Event made{{.id = this, .event = type, .status = status}};
  if (cause) {
    if (cause->kind == Kind::kReq || cause->kind == Kind::kRep) {
      agree(*cause);
      made.param.conn = {.responder_resources = cause->initiator_depth,
                         .initiator_depth = cause->responder_resources,
                         .flow_control = cause->flow_control,
                         .retry_count = cause->retry_count,
                         .rnr_retry_count = cause->rnr_retry_count,
                         .srq = cause->srq,
                         .qp_num = cause->qpn};
    } else if (cause->kind == Kind::kSidrRep && status == 0) {
      made.param.ud = {.ah_attr = path_to(std::bit_cast<os::Address>(path_.dgid)),
                       .qp_num = cause->qpn,
                       .qkey = cause->qkey};
    }
    if (cause->kind != Kind::kRtu && cause->kind != Kind::kDreq && cause->kind != Kind::kDrep) {
      const size_t start = user_data_start(cause->kind);
      const size_t size = private_data_size(cause->kind) - start;
      std::memcpy(made.private_data.data(), &cause->private_data[start], size);
      // `param.ud` has it at the same offset.
      made.param.conn.private_data_len = static_cast<uint8_t>(size);
    }
  }
  if (type != RDMA_CM_EVENT_CONNECT_REQUEST) {
    asked_through_.reset();
    return post(made);
  }
  made.listen_id = listener_;
  listener_->post(made);
}

int Id::qp_attributes(ibv_qp_attr& attr) const {
  const ibv_qp_state state = attr.qp_state;
  require_device();
  attr = {.qp_state = state, .port_num = kPort};
  if (datagram()) {
    attr.qkey = RDMA_UDP_QKEY;
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
  }
  if (state == IBV_QPS_INIT) {
    if (comm_) attr.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (terms_.responder_resources > 0) {
      attr.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
    }
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (!terms_.known || (state != IBV_QPS_RTR && state != IBV_QPS_RTS)) {
    refuse(EINVAL, {Reason::kWrongState, "qp_state", state, IBV_QPS_INIT});
  }
  const auto reliable = [&](int mask) { return qp_type == IBV_QPT_RC ? mask : 0; };
  if (state == IBV_QPS_RTR) {
    attr.ah_attr = path_to(std::bit_cast<os::Address>(path_.dgid));
    attr.path_mtu = static_cast<ibv_mtu>(path_.mtu);
    attr.dest_qp_num = terms_.peer_qpn;
    attr.rq_psn = terms_.receive_psn;
    attr.max_dest_rd_atomic = terms_.responder_resources;
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  }
  attr.sq_psn = terms_.send_psn;
  attr.timeout = ack_timeout();
  attr.retry_cnt = terms_.retry_count;
  attr.rnr_retry = terms_.rnr_retry_count;
  attr.max_rd_atomic = terms_.initiator_depth;
  return IBV_QP_STATE | IBV_QP_SQ_PSN |
         reliable(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

}  // namespace hv::cm
