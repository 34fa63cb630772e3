#include "rpma/peer.hpp"

#include <netdb.h>

#include <algorithm>
#include <climits>

namespace hostverbs::internal {
namespace {

ibv_device_attr_ex query(ibv_context* device) {
  if (!device) fail(Errc::kInvalid, "the device is null");
  ibv_device_attr_ex attributes{};
  check(ibv_query_device_ex(device, nullptr, &attributes), "ibv_query_device_ex");
  return attributes;
}

Owned<ibv_pd> allocate_pd(ibv_context* device) {
  Owned<ibv_pd> pd(ibv_alloc_pd(device));
  if (!pd) fail_call("ibv_alloc_pd", errno, errno == ENOMEM ? Errc::kNoMemory : Errc::kProvider);
  return pd;
}

Owned<rdma_addrinfo> look_up(const std::string& address, const char* port, int flags) {
  const rdma_addrinfo hints{
      .ai_flags = flags, .ai_qp_type = IBV_QPT_RC, .ai_port_space = RDMA_PS_TCP};
  rdma_addrinfo* found = nullptr;
  const int result = rdma_getaddrinfo(address.c_str(), port, &hints, &found);
  if (result == -1 || result == EAI_SYSTEM) fail_call("rdma_getaddrinfo", errno);
  if (result != 0) {
    throw Error(Errc::kProvider, "rdma_getaddrinfo of " + address + ": " + gai_strerror(result));
  }
  return Owned<rdma_addrinfo>(found);
}

Owned<rdma_cm_id> create_id(rdma_event_channel* channel) {
  rdma_cm_id* id = nullptr;
  check(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP), "rdma_create_id");
  return Owned<rdma_cm_id>(id);
}

int milliseconds(Timeout timeout) {
  return static_cast<int>(std::clamp(timeout, kNoWait, Timeout{INT_MAX}).count());
}

}  // namespace

Domain::Domain(ibv_context* device) : attributes(query(device)), pd(allocate_pd(device)) {}

unsigned Domain::read_destination_access() const {
  // iWARP delivers a read's response as a write.
  const bool iwarp = pd->context->device->transport_type == IBV_TRANSPORT_IWARP;
  return IBV_ACCESS_LOCAL_WRITE | (iwarp ? IBV_ACCESS_REMOTE_WRITE : 0);
}

uint32_t Domain::pieces(uint32_t wanted, int device_limit) {
  return std::max(1U, std::min({wanted, kMaxPieces, static_cast<uint32_t>(device_limit)}));
}

Owned<rdma_cm_id> bound_id(rdma_event_channel* channel, const std::string& address,
                           const char* port) {
  const auto found = look_up(address, port, RAI_PASSIVE);
  auto id = create_id(channel);
  check(rdma_bind_addr(id.get(), found->ai_src_addr), "rdma_bind_addr");
  return id;
}

Owned<rdma_cm_id> resolved_id(const std::string& address, const char* port, Timeout timeout) {
  const auto found = look_up(address, port, 0);
  auto id = create_id(nullptr);
  check(rdma_resolve_addr(id.get(), found->ai_src_addr, found->ai_dst_addr, milliseconds(timeout)),
        "rdma_resolve_addr");
  return id;
}

Owned<rdma_cm_id> routed_id(const std::string& address, const char* port, Timeout timeout) {
  auto id = resolved_id(address, port, timeout);
  check(rdma_resolve_route(id.get(), milliseconds(timeout)), "rdma_resolve_route");
  return id;
}

}  // namespace hostverbs::internal

namespace hostverbs::rpma {

using namespace internal;

ibv_context* find_device(const std::string& address, Side side) {
  const auto id = side == Side::kLocal
                      ? bound_id(nullptr, address, nullptr)
                      : resolved_id(address, nullptr, ConnectionConfig().resolve_timeout);
  if (!id->verbs) fail(Errc::kInvalid, "a wildcard address names no one device");
  return id->verbs;
}

bool supports_on_demand_paging(ibv_context* device) {
  constexpr uint32_t kNeeded = IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE;
  const ibv_odp_caps caps = query(device).odp_caps;
  return (caps.general_caps & IBV_ODP_SUPPORT) &&
         (caps.per_transport_caps.rc_odp_caps & kNeeded) == kNeeded;
}

Peer::Peer(ibv_context* device) { state_ = std::make_shared<Domain>(device); }

}  // namespace hostverbs::rpma
