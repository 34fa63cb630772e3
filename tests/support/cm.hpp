// Connections made through librdmacm. Link the target test_support_cm.
#pragma once

#include <rdma/rdma_cma.h>

#include <array>
#include <set>

#include "support/objects.hpp"
#include "support/process.hpp"

namespace hv::test {

inline bool is_datagram(rdma_port_space space) {
  return space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;
}

// This test's own, and its children's. It is below the ephemeral ones, so no other test gets it.
extern const uint16_t kCmPort;

struct SocketAddress {
  explicit SocketAddress(const char* host = "127.0.0.1", uint16_t port = kCmPort);
  // librdmacm takes no const addresses, though it writes to none.
  operator sockaddr*() const { return reinterpret_cast<sockaddr*>(&storage); }

  mutable sockaddr_storage storage{};
};

std::string host_of(const sockaddr* address);

// The errno of a call that returned -1, or else what it returned.
inline int error_of(int result) { return result == -1 ? errno : result; }

// A copy of an event, which has been acknowledged. Its private data is in `data`.
struct CmEvent : rdma_cm_event {
  std::array<uint8_t, 256> data;
};

// These throw if nothing comes before the deadline, or something else. TIMEWAIT_EXIT comes by the
// clock, so they pass over it unless it is wanted.
CmEvent next_cm_event(rdma_event_channel* channel, bool with_timewait = false);
CmEvent expect_cm_event(rdma_event_channel* channel, rdma_cm_event_type type);

inline constexpr rdma_conn_param kUsualTerms{
    .responder_resources = 1, .initiator_depth = 1, .retry_count = 7, .rnr_retry_count = 7};

// A channel and its ids, whose QPs share a CQ and a registered buffer.
class CmSide {
 public:
  explicit CmSide(rdma_port_space port_space = RDMA_PS_TCP);
  CmSide(const CmSide&) = delete;
  CmSide& operator=(const CmSide&) = delete;
  ~CmSide();

  // The new id becomes `id`, as does that of a request. The side destroys those that remain.
  rdma_cm_id* make_id();
  void destroy(rdma_cm_id* doomed);
  ibv_qp_init_attr qp_init_attributes() const;
  void add_qp() const;

  CmEvent next();
  CmEvent expect(rdma_cm_event_type type);
  bool has_event(std::chrono::milliseconds limit = kGlance) const;

  void listen(const SocketAddress& address = SocketAddress(), int backlog = 0);
  // Makes an id that has its route, and leaves the events of other ids alone.
  rdma_cm_id* resolve(const SocketAddress& address = SocketAddress());
  // These two give the id a QP, and do not wait for the outcome. accept() returns the request.
  rdma_cm_id* connect(rdma_conn_param terms = kUsualTerms,
                      const SocketAddress& address = SocketAddress());
  CmEvent accept(rdma_conn_param terms = kUsualTerms);

  // A message is one number, which travels as the immediate. A datagram needs `to`.
  void post_receive(ibv_qp* qp) const;
  void send(ibv_qp* qp, uint32_t number, const rdma_ud_param* to = nullptr) const;
  uint32_t received() const;

  rdma_port_space space;
  rdma_event_channel* channel;
  rdma_cm_id* listener = nullptr;
  rdma_cm_id* id = nullptr;
  std::set<rdma_cm_id*> ids;
  Buffer buffer{kPage};
  Owned<ibv_pd> pd;
  Owned<ibv_mr> mr;
  Owned<ibv_cq> send_cq;
  Owned<ibv_cq> recv_cq;

 private:
  CmEvent adopt(const CmEvent& event);
};

// A CmSide in another process. Make it before the test's own, as with Peer.
class CmPeer : public Process {
 public:
  explicit CmPeer(rdma_port_space space = RDMA_PS_TCP);

  // Runs `function(CmSide&)` in the peer and returns its result; see Process.
  template <class Function>
  auto operator()(Function function) {
    return call([function, side = side_] { return function(*side); });
  }

  // The same without waiting. Collect the outcome with result().
  template <class Function>
  void launch(Function function) {
    start([function, side = side_] { return function(*side); });
  }

  // Shorthands for the commonest calls.
  void listen(const SocketAddress& address = SocketAddress(), int backlog = 0);
  void connect();
  CmEvent accept(rdma_conn_param terms = kUsualTerms);
  CmEvent expect(rdma_cm_event_type type);
  void post_receive();
  uint32_t received();

 private:
  CmSide* side_;  // an address in the peer
};

// Connects to a server that listens, which may be a CmSide or a CmPeer, as may the client.
template <class Server, class Client>
void establish(Server& server, Client& client) {
  client.connect();
  server.accept();
  client.expect(RDMA_CM_EVENT_ESTABLISHED);
  server.expect(RDMA_CM_EVENT_ESTABLISHED);
}

}  // namespace hv::test
