// What librdmacm's entry points share. They are in libibverbs.so.1 with the prefix hv_, since they
// need the driver and its thread. librdmacm.so.1 only jumps to them.
#pragma once

#include "abi/entry.hpp"
#include "cm/id.hpp"

namespace hv::abi {

inline cm::EventChannel& usable(rdma_event_channel* handle) {
  if (!handle) refuse(EINVAL, {Reason::kBadValue, "a null channel"});
  auto& channel = *static_cast<cm::EventChannel*>(handle);
  if (channel.born != verbs::Context::generation) {
    refuse(EINVAL, {Reason::kParentsObject, "channel"});
  }
  return channel;
}

inline cm::Id& usable(rdma_cm_id* handle) {
  if (!handle) refuse(EINVAL, {Reason::kBadValue, "a null id"});
  auto& id = *static_cast<cm::Id*>(handle);
  if (id.born != verbs::Context::generation) refuse(EINVAL, {Reason::kParentsObject, "id"});
  return id;
}

template <class Work>
auto locked(cm::Id& id, Work work) {
  const std::lock_guard control(id.manager.driver.control);
  return work();
}

// Runs `work(id)` under the control mutex. Returns 0, or -1 with errno.
template <class Work>
int with_id(rdma_cm_id* handle, Work work, Verb verb = Verb()) {
  return zero_or_minus_one(
      [&] {
        cm::Id& id = usable(handle);
        locked(id, [&] { work(id); });
      },
      verb);
}

// Acknowledges the event that a synchronous id's last call has left in it, if any.
void acknowledge_last(cm::Id& id);
// Waits for the event that ends a synchronous id's call. A cancellation point.
int complete(rdma_cm_id* handle);

// connect_qp() takes the id's QP to RTS, and fail_qp() to the error state. Both return an errno,
// and do nothing if the id has no QP.
int connect_qp(cm::Id& id, const rdma_conn_param* depths);
int fail_qp(cm::Id& id);

int create_id(rdma_event_channel* channel, rdma_cm_id** made, void* context, int space, int type);

HV_EXPORT int hv_rdma_destroy_id(rdma_cm_id* handle);
HV_EXPORT int hv_rdma_get_cm_event(rdma_event_channel* handle, rdma_cm_event** fetched);
HV_EXPORT int hv_rdma_ack_cm_event(rdma_cm_event* handle);
HV_EXPORT int hv_rdma_bind_addr(rdma_cm_id* handle, sockaddr* address);
HV_EXPORT int hv_rdma_resolve_addr(rdma_cm_id* handle, sockaddr* source, sockaddr* destination,
                                   int timeout);
HV_EXPORT int hv_rdma_resolve_route(rdma_cm_id* handle, int timeout);

}  // namespace hv::abi
