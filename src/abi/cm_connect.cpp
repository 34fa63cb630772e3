// librdmacm: addresses, connections and multicast groups.
#include "abi/cm.hpp"

namespace hv::abi {
namespace {

using cm::Id;

// Runs `work(id)`, and waits for the resulting event if the id is synchronous. An asynchronous id
// must not be touched after `work`, since the thread that fetches the event may destroy it.
template <class Work>
int start_and_complete(rdma_cm_id* handle, Work work, Verb verb = Verb()) {
  bool synchronous = false;
  const int error = status(
      [&] {
        Id& id = usable(handle);
        synchronous = id.own_channel != nullptr;
        work(id);
      },
      verb);
  if (error != 0) return -1;
  return synchronous ? complete(handle) : 0;
}

template <class Work>
int start_locked(rdma_cm_id* handle, Work work, Verb verb = Verb()) {
  return start_and_complete(
      handle, [&](Id& id) { locked(id, [&] { work(id); }); }, verb);
}

// The program's rdma_conn_param, with the defaults and the QP's number filled in.
rdma_conn_param completed(Id& id, const rdma_conn_param* given) {
  if (!given && !id.qp && id.qp_type != IBV_QPT_UD) {
    refuse(EINVAL, {Reason::kBadValue, "a null conn_param for an id that has no QP"});
  }
  const rdma_conn_param offer = locked(id, [&] { return id.offer(); });
  rdma_conn_param result = given ? *given : offer;
  if (result.responder_resources == RDMA_MAX_RESP_RES) {
    result.responder_resources = offer.responder_resources;
  }
  if (result.initiator_depth == RDMA_MAX_INIT_DEPTH) result.initiator_depth = offer.initiator_depth;
  if (id.qp_type != IBV_QPT_UD) {
    require_at_most("responder_resources", result.responder_resources, id.max_depth());
    require_at_most("initiator_depth", result.initiator_depth, id.max_depth());
  }
  if (id.qp) {
    result.qp_num = id.qp->qp_num;
    result.srq = id.qp->srq != nullptr;
  }
  return result;
}

int reject(rdma_cm_id* handle, const void* data, uint8_t size, cm::Verdict verdict) {
  return with_id(
      handle, [&](Id& id) { id.reject(data, size, verdict); }, "rdma_reject");
}

}  // namespace

HV_EXPORT int hv_rdma_set_option(rdma_cm_id* handle, int level, int name, void* value,
                                 size_t size) {
  return with_id(handle, [&](Id& id) { id.set_option(level, name, value, size); });
}

HV_EXPORT int hv_rdma_bind_addr(rdma_cm_id* handle, sockaddr* address) {
  return with_id(handle, [&](Id& id) { id.bind(address); });
}

HV_EXPORT int hv_rdma_listen(rdma_cm_id* handle, int backlog) {
  return with_id(handle, [&](Id& id) { id.listen(backlog); });
}

// Resolving an address or a route never waits, so the time-outs are unused.
HV_EXPORT int hv_rdma_resolve_addr(rdma_cm_id* handle, sockaddr* source, sockaddr* destination,
                                   int) {
  return start_locked(handle, [&](Id& id) { id.resolve_address(source, destination); });
}

HV_EXPORT int hv_rdma_resolve_route(rdma_cm_id* handle, int) {
  return start_locked(handle, [&](Id& id) { id.resolve_route(); });
}

HV_EXPORT int hv_rdma_connect(rdma_cm_id* handle, rdma_conn_param* given) {
  return start_and_complete(handle, [&](Id& id) {
    const rdma_conn_param parameters = completed(id, given);
    locked(id, [&] { id.connect(parameters); });
  });
}

HV_EXPORT int hv_rdma_accept(rdma_cm_id* handle, rdma_conn_param* given) {
  const auto accept = [&](Id& id) {
    const rdma_conn_param parameters = completed(id, given);
    // Checked before the QP changes state, so that a refused call can be made again.
    locked(id, [&] { id.check_accept(parameters); });
    if (const int failure = connect_qp(id, &parameters)) {
      refuse(failure, {Reason::kWrongState, "the id's QP in its present state"});
    }
    locked(id, [&] { id.accept(parameters); });
  };
  if (!handle || handle->qp_type != IBV_QPT_UD) return start_and_complete(handle, accept);
  // No event follows a SIDR REP, so a synchronous UD id does not wait.
  return zero_or_minus_one([&] {
    Id& id = usable(handle);
    accept(id);
    if (id.own_channel) acknowledge_last(id);
  });
}

HV_EXPORT int hv_rdma_reject(rdma_cm_id* handle, const void* data, uint8_t size) {
  return reject(handle, data, size, cm::kConsumerReject);
}

HV_EXPORT int hv_rdma_reject_ece(rdma_cm_id* handle, const void* data, uint8_t size) {
  return reject(handle, data, size, cm::kVendorOptionUnsupported);
}

HV_EXPORT int hv_rdma_establish(rdma_cm_id* handle) {
  return with_id(handle, [&](Id& id) {
    if (id.qp) refuse(EINVAL, {Reason::kWrongState, "an id that has a QP"});
    id.establish();
  });
}

HV_EXPORT int hv_rdma_notify(rdma_cm_id* handle, ibv_event_type event) {
  return with_id(handle, [&](Id& id) { id.notify(event); });
}

HV_EXPORT int hv_rdma_disconnect(rdma_cm_id* handle) {
  bool waits = false;
  const int error = status([&] {
    Id& id = usable(handle);
    if (const int failure = fail_qp(id))
      refuse(failure, {Reason::kWrongState, "the id's QP in its present state"});
    waits = locked(id, [&] { return id.disconnect() && id.own_channel; });
  });
  if (error != 0) return -1;
  return waits ? complete(handle) : 0;
}

HV_EXPORT int hv_rdma_join_multicast(rdma_cm_id* handle, sockaddr* address, void* context) {
  return start_locked(handle, [&](Id& id) { id.join(address, false, context); });
}

HV_EXPORT int hv_rdma_join_multicast_ex(rdma_cm_id* handle, rdma_cm_join_mc_attr_ex* attr,
                                        void* context) {
  return start_locked(handle, [&](Id& id) {
    constexpr uint32_t kBoth = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
    require_supported("comp_mask", attr->comp_mask, kBoth);
    if (attr->comp_mask != kBoth) {
      refuse(EINVAL, {Reason::kMissingAttribute, "comp_mask", attr->comp_mask, kBoth});
    }
    require_at_most("join_flags", attr->join_flags, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
    id.join(attr->addr, attr->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context);
  });
}

HV_EXPORT int hv_rdma_leave_multicast(rdma_cm_id* handle, sockaddr* address) {
  return zero_or_minus_one([&] {
    Id& id = usable(handle);
    const Id::Group left = locked(id, [&] { return id.leave(address); });
    const auto gid = std::bit_cast<ibv_gid>(left.address);
    if (id.qp && !left.send_only) ibv_detach_mcast(id.qp, &gid, 0);
  });
}

// The device has no vendor options to negotiate, which is how a peer without ECE looks.
HV_EXPORT int hv_rdma_set_local_ece(rdma_cm_id* handle, ibv_ece* ece) {
  return with_id(handle, [&](Id& id) {
    if (id.qp || !ece || !ece->vendor_id || ece->comp_mask) {
      refuse(EINVAL, {Reason::kBadValue, "ece"});
    }
  });
}

HV_EXPORT int hv_rdma_get_remote_ece(rdma_cm_id* handle, ibv_ece* ece) {
  return with_id(handle, [&](Id& id) {
    if (id.qp || !ece) refuse(EINVAL, {Reason::kBadValue, "ece"});
    *ece = {};
  });
}

}  // namespace hv::abi
