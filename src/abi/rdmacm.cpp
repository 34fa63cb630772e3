// librdmacm.so.1. The calls that need the driver are forwarded to libibverbs.so.1 (abi/cm.hpp), and
// the others are here.
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <rdma/rsocket.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "base/cm_event_names.hpp"

#define HV_EXPORT extern "C" __attribute__((visibility("default")))

// Every forwarded call has at most five integer or pointer arguments, so one signature serves for
// all.
using Word = intptr_t;
#define HV_FORWARD(name)                                                  \
  extern "C" Word hv_##name(Word, Word, Word, Word, Word);                \
  HV_EXPORT Word forward_##name(Word, Word, Word, Word, Word) asm(#name); \
  Word forward_##name(Word a, Word b, Word c, Word d, Word e) { return hv_##name(a, b, c, d, e); }

#define HV_LACKS(name)                      \
  HV_EXPORT Word lacks_##name() asm(#name); \
  Word lacks_##name() { return errno = EOPNOTSUPP, -1; }

#include "rdmacm_entries.inc"

// No rsocket can exist, so every descriptor is an ordinary one.
HV_EXPORT int rpoll(pollfd* descriptors, nfds_t count, int timeout) {
  return poll(descriptors, count, timeout);
}

HV_EXPORT int rselect(int count, fd_set* readable, fd_set* writable, fd_set* exceptional,
                      timeval* timeout) {
  return select(count, readable, writable, exceptional, timeout);
}

HV_EXPORT const char* rdma_event_str(rdma_cm_event_type event) {
  unsigned index = 0;
  std::memcpy(&index, &event, sizeof index);
  return hv::cm_event_name(index);
}

namespace {

__be16 port_of(const sockaddr_in& address) {
  static_assert(offsetof(sockaddr_in, sin_port) == offsetof(sockaddr_in6, sin6_port));
  return address.sin_port;
}

bool copy_address(sockaddr*& to, socklen_t& size, const sockaddr* from, socklen_t from_size) {
  if (to || !from || from_size == 0) return true;
  to = static_cast<sockaddr*>(malloc(from_size));
  if (to) std::memcpy(to, from, size = from_size);
  return to != nullptr;
}

// Returns getaddrinfo's error, or EAI_MEMORY.
int look_up(const char* node, const char* service, rdma_addrinfo& result) {
  const bool datagram = result.ai_qp_type == IBV_QPT_UD || result.ai_port_space == RDMA_PS_UDP ||
                        result.ai_port_space == RDMA_PS_IPOIB;
  const bool passive = result.ai_flags & RAI_PASSIVE;
  const addrinfo hints{.ai_flags = (passive ? AI_PASSIVE : 0) |
                                   (result.ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
                       .ai_family = result.ai_family,
                       .ai_socktype = datagram ? SOCK_DGRAM : SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(node, service, &hints, &found)) return error;
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  result.ai_flags &= RAI_PASSIVE;
  result.ai_family = found->ai_family;
  if (result.ai_qp_type == 0) result.ai_qp_type = datagram ? IBV_QPT_UD : IBV_QPT_RC;
  if (result.ai_port_space == 0) result.ai_port_space = datagram ? RDMA_PS_UDP : RDMA_PS_TCP;
  return copy_address(passive ? result.ai_src_addr : result.ai_dst_addr,
                      passive ? result.ai_src_len : result.ai_dst_len, found->ai_addr,
                      found->ai_addrlen)
             ? 0
             : EAI_MEMORY;
}

}  // namespace

HV_EXPORT __be16 rdma_get_src_port(rdma_cm_id* id) { return port_of(id->route.addr.src_sin); }
HV_EXPORT __be16 rdma_get_dst_port(rdma_cm_id* id) { return port_of(id->route.addr.dst_sin); }

// Uses free(), since programs put addresses from malloc() into a result.
HV_EXPORT void rdma_freeaddrinfo(rdma_addrinfo* list) {
  while (rdma_addrinfo* entry = list) {
    list = entry->ai_next;
    for (void* part :
         std::array<void*, 7>{entry->ai_src_addr, entry->ai_dst_addr, entry->ai_src_canonname,
                              entry->ai_dst_canonname, entry->ai_route, entry->ai_connect, entry}) {
      free(part);
    }
  }
}

HV_EXPORT int rdma_getaddrinfo(const char* node, const char* service, const rdma_addrinfo* hints,
                               rdma_addrinfo** results) {
  if (!results || (!node && !service && !hints)) return errno = EINVAL, -1;
  const rdma_addrinfo given = hints ? *hints : rdma_addrinfo{};
  std::unique_ptr<rdma_addrinfo, void (*)(rdma_addrinfo*)> result(
      static_cast<rdma_addrinfo*>(malloc(sizeof given)), rdma_freeaddrinfo);
  if (!result) return EAI_MEMORY;
  *result = {given.ai_flags, given.ai_family, given.ai_qp_type, given.ai_port_space};
  if (node || service) {
    if (const int error = look_up(node, service, *result)) return error;
  } else if (!copy_address(result->ai_dst_addr, result->ai_dst_len, given.ai_dst_addr,
                           given.ai_dst_len)) {
    return EAI_MEMORY;
  }
  if (!copy_address(result->ai_src_addr, result->ai_src_len, given.ai_src_addr, given.ai_src_len)) {
    return EAI_MEMORY;
  }
  *results = result.release();
  return 0;
}
