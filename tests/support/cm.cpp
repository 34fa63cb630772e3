#include "support/cm.hpp"

#include <arpa/inet.h>
#include <unistd.h>

#include <cstring>

namespace hv::test {

// The tests of the distribution's programs use 7174, 18515, and the ports from 20,000 up. A test
// may also use the port after its own, and ctest starts tests with consecutive process ids.
const uint16_t kCmPort = static_cast<uint16_t>(8000 + 2 * (getpid() % 5000));

SocketAddress::SocketAddress(const char* host, uint16_t port) {
  sockaddr_in four{AF_INET, htons(port)};
  sockaddr_in6 six{AF_INET6, htons(port)};
  if (inet_pton(AF_INET, host, &four.sin_addr) == 1) {
    memcpy(&storage, &four, sizeof four);
  } else {
    require(inet_pton(AF_INET6, host, &six.sin6_addr) == 1, host);
    memcpy(&storage, &six, sizeof six);
  }
}

std::string host_of(const sockaddr* address) {
  const void* bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
  if (address->sa_family == AF_INET6) {
    bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
  }
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(address->sa_family, bytes, text.data(), text.size());
  return text.data();
}

CmEvent next_cm_event(rdma_event_channel* channel, bool with_timewait) {
  for (;;) {
    if (!readable(channel->fd, kDeadline)) throw std::runtime_error("no CM event came");
    rdma_cm_event* event = nullptr;
    require_zero(rdma_get_cm_event(channel, &event), "rdma_get_cm_event");
    CmEvent copy{*event};
    const rdma_conn_param& given = event->param.conn;
    if (given.private_data_len > 0) {
      memcpy(copy.data.data(), given.private_data, given.private_data_len);
    }
    require_zero(rdma_ack_cm_event(event), "rdma_ack_cm_event");
    if (with_timewait || copy.event != RDMA_CM_EVENT_TIMEWAIT_EXIT) return copy;
  }
}

CmEvent expect_cm_event(rdma_event_channel* channel, rdma_cm_event_type type) {
  const CmEvent event = next_cm_event(channel, type == RDMA_CM_EVENT_TIMEWAIT_EXIT);
  if (event.event == type) return event;
  throw std::runtime_error(std::string("expected ") + rdma_event_str(type) + ", but got " +
                           rdma_event_str(event.event) + " " + std::to_string(event.status));
}

CmSide::CmSide(rdma_port_space port_space)
    : space(port_space), channel(rdma_create_event_channel()) {
  require(channel != nullptr, "rdma_create_event_channel");
  ibv_context** devices = rdma_get_devices(nullptr);
  require(devices != nullptr, "rdma_get_devices");
  ibv_context* context = devices[0];
  rdma_free_devices(devices);
  pd = own(ibv_alloc_pd(context));
  mr = register_memory(pd, buffer.all());
  send_cq = own(ibv_create_cq(context, 256, nullptr, nullptr, 0));
  recv_cq = own(ibv_create_cq(context, 4096, nullptr, nullptr, 0));
}

CmSide::~CmSide() {
  while (!ids.empty()) destroy(*ids.begin());
  rdma_destroy_event_channel(channel);
}

rdma_cm_id* CmSide::make_id() {
  require_zero(rdma_create_id(channel, &id, this, space), "rdma_create_id");
  ids.insert(id);
  return id;
}

void CmSide::destroy(rdma_cm_id* doomed) {
  ids.erase(doomed);
  if (doomed->qp != nullptr) rdma_destroy_qp(doomed);
  if (rdma_destroy_id(doomed) != 0) add_failure("rdma_destroy_id failed");
}

ibv_qp_init_attr CmSide::qp_init_attributes() const {
  return {.send_cq = send_cq,
          .recv_cq = recv_cq,
          .cap = {.max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1},
          .qp_type = is_datagram(space) ? IBV_QPT_UD : IBV_QPT_RC};
}

void CmSide::add_qp() const {
  ibv_qp_init_attr attributes = qp_init_attributes();
  require_zero(rdma_create_qp(id, pd, &attributes), "rdma_create_qp");
}

CmEvent CmSide::adopt(const CmEvent& event) {
  if (event.event == RDMA_CM_EVENT_CONNECT_REQUEST) ids.insert(id = event.id);
  return event;
}

CmEvent CmSide::next() { return adopt(next_cm_event(channel)); }
CmEvent CmSide::expect(rdma_cm_event_type type) { return adopt(expect_cm_event(channel, type)); }
bool CmSide::has_event(std::chrono::milliseconds limit) const {
  return readable(channel->fd, limit);
}

void CmSide::listen(const SocketAddress& address, int backlog) {
  listener = make_id();
  require_zero(rdma_bind_addr(listener, address), "rdma_bind_addr");
  require_zero(rdma_listen(listener, backlog), "rdma_listen");
}

rdma_cm_id* CmSide::resolve(const SocketAddress& address) {
  require_zero(rdma_create_id(nullptr, &id, this, space), "rdma_create_id");
  ids.insert(id);
  require_zero(rdma_resolve_addr(id, nullptr, address, 2000), "rdma_resolve_addr");
  require_zero(rdma_resolve_route(id, 2000), "rdma_resolve_route");
  require_zero(rdma_migrate_id(id, channel), "rdma_migrate_id");
  return id;
}

rdma_cm_id* CmSide::connect(rdma_conn_param terms, const SocketAddress& address) {
  resolve(address);
  add_qp();
  require_zero(rdma_connect(id, &terms), "rdma_connect");
  return id;
}

CmEvent CmSide::accept(rdma_conn_param terms) {
  const CmEvent request = expect(RDMA_CM_EVENT_CONNECT_REQUEST);
  add_qp();
  require_zero(rdma_accept(id, &terms), "rdma_accept");
  return request;
}

void CmSide::post_receive(ibv_qp* qp) const {
  ibv_sge sge{address_of(buffer.data()), kPage, mr->lkey};
  ibv_recv_wr request{.sg_list = &sge, .num_sge = 1};
  ibv_recv_wr* bad = nullptr;
  require_zero(ibv_post_recv(qp, &request, &bad), "ibv_post_recv");
}

void CmSide::send(ibv_qp* qp, uint32_t number, const rdma_ud_param* to) const {
  ibv_send_wr request{.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED};
  request.imm_data = number;
  Owned<ibv_ah> ah;
  if (to != nullptr) {
    ibv_ah_attr path = to->ah_attr;
    ah = own(ibv_create_ah(pd, &path), "ibv_create_ah");
    request.wr.ud = {ah, to->qp_num, to->qkey};
  }
  ibv_send_wr* bad = nullptr;
  require_zero(ibv_post_send(qp, &request, &bad), "ibv_post_send");
  const ibv_wc_status status = next_completion(send_cq).status;
  if (status != IBV_WC_SUCCESS) throw std::runtime_error(ibv_wc_status_str(status));
}

uint32_t CmSide::received() const {
  const ibv_wc completion = next_completion(recv_cq);
  if (completion.status == IBV_WC_SUCCESS) return completion.imm_data;
  throw std::runtime_error(ibv_wc_status_str(completion.status));
}

CmPeer::CmPeer(rdma_port_space space)
    : side_(call([space] { return keep(std::make_unique<CmSide>(space)).get(); })) {}

void CmPeer::listen(const SocketAddress& address, int backlog) {
  (*this)([address, backlog](CmSide& side) { side.listen(address, backlog); });
}

void CmPeer::connect() {
  (*this)([](CmSide& side) { side.connect(); });
}

CmEvent CmPeer::accept(rdma_conn_param terms) {
  return (*this)([terms](CmSide& side) { return side.accept(terms); });
}

CmEvent CmPeer::expect(rdma_cm_event_type type) {
  return (*this)([type](CmSide& side) { return side.expect(type); });
}

void CmPeer::post_receive() {
  (*this)([](CmSide& side) { side.post_receive(side.id->qp); });
}

uint32_t CmPeer::received() {
  return (*this)([](CmSide& side) { return side.received(); });
}

}  // namespace hv::test
