// librdmacm: an id's QP, SRQ and CQs, and the endpoint calls that make them all at once.
#include "abi/cm.hpp"

namespace hv::abi {
namespace {

using cm::Id;

int modify(Id& id, ibv_qp* qp, ibv_qp_state state, const rdma_conn_param* depths = nullptr) {
  ibv_qp_attr attr{.qp_state = state};
  int mask = 0;
  if (with_id(
          &id, [&](Id&) { mask = id.qp_attributes(attr); }, "rdma_init_qp_attr") != 0)
    return errno;
  if (depths) {
    attr.max_dest_rd_atomic = depths->responder_resources;
    attr.max_rd_atomic = depths->initiator_depth;
  }
  return ibv_modify_qp(qp, &attr, mask);
}

int ready_new_qp(Id& id, ibv_qp* qp) {
  if (const int error = modify(id, qp, IBV_QPS_INIT); error || id.qp_type != IBV_QPT_UD)
    return error;
  ibv_qp_attr attr{.qp_state = IBV_QPS_RTR};
  if (const int error = ibv_modify_qp(qp, &attr, IBV_QP_STATE)) return error;
  attr.qp_state = IBV_QPS_RTS;
  return ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
}

// Creates a CQ and its completion channel, unless the program has passed a CQ or the queue has no
// depth.
bool provide_cq(Id& id, ibv_cq*& wanted, uint32_t depth, ibv_cq*& cq, ibv_comp_channel*& channel) {
  if (!wanted && !cq && depth > 0) {
    channel = ibv_create_comp_channel(id.verbs);
    if (channel) cq = ibv_create_cq(id.verbs, static_cast<int>(depth), &id, channel, 0);
    if (!cq) return false;
  }
  if (!wanted) wanted = cq;
  return true;
}

void destroy_cqs(rdma_cm_id& id) {
  const int error = errno;
  if (id.send_cq && id.send_cq != id.recv_cq) ibv_destroy_cq(id.send_cq);
  if (id.recv_cq) ibv_destroy_cq(id.recv_cq);
  if (id.send_cq_channel && id.send_cq_channel != id.recv_cq_channel) {
    ibv_destroy_comp_channel(id.send_cq_channel);
  }
  if (id.recv_cq_channel) ibv_destroy_comp_channel(id.recv_cq_channel);
  id.send_cq = id.recv_cq = nullptr;
  id.send_cq_channel = id.recv_cq_channel = nullptr;
  errno = error;
}

Id& with_device(rdma_cm_id* handle) {
  Id& id = usable(handle);
  id.require_device();
  return id;
}

}  // namespace

int connect_qp(Id& id, const rdma_conn_param* depths) {
  if (!id.qp || id.qp_type == IBV_QPT_UD) return 0;
  for (const ibv_qp_state state : {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS}) {
    if (const int error = modify(id, id.qp, state, depths)) return error;
  }
  return 0;
}

int fail_qp(Id& id) {
  ibv_qp_attr attr{.qp_state = IBV_QPS_ERR};
  return id.qp ? ibv_modify_qp(id.qp, &attr, IBV_QP_STATE) : 0;
}

HV_EXPORT int hv_rdma_init_qp_attr(rdma_cm_id* handle, ibv_qp_attr* attr, int* mask) {
  return with_id(handle, [&](Id& id) { *mask = id.qp_attributes(*attr); });
}

HV_EXPORT int hv_rdma_create_qp_ex(rdma_cm_id* handle, ibv_qp_init_attr_ex* attr) {
  const int refused = status([&] {
    const Id& id = with_device(handle);
    if (id.qp) refuse(EINVAL, {Reason::kInUse, "the id's QP"});
    if (!(attr->comp_mask & IBV_QP_INIT_ATTR_PD) || !attr->pd) attr->pd = id.pd;
    attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
    if (attr->pd->context != id.verbs) refuse(EINVAL, {Reason::kForeignObject, "pd"});
    if (!attr->srq) attr->srq = id.srq;
  });
  if (refused != 0) return -1;
  auto& id = *static_cast<Id*>(handle);
  const ibv_qp_init_attr_ex given = *attr;
  if (provide_cq(id, attr->send_cq, attr->cap.max_send_wr, id.send_cq, id.send_cq_channel) &&
      provide_cq(id, attr->recv_cq, attr->cap.max_recv_wr, id.recv_cq, id.recv_cq_channel)) {
    if (ibv_qp* qp = ibv_create_qp_ex(id.verbs, attr)) {
      const int error = ready_new_qp(id, qp);
      if (error == 0) {
        id.pd = qp->pd;
        id.qp = qp;
        id.qp_number = qp->qp_num;
        return 0;
      }
      ibv_destroy_qp(qp);
      errno = error;
    }
  }
  destroy_cqs(id);
  *attr = given;
  return -1;
}

HV_EXPORT int hv_rdma_create_qp(rdma_cm_id* handle, ibv_pd* pd, ibv_qp_init_attr* attr) {
  ibv_qp_init_attr_ex extended = extend(*attr, pd);
  const int result = hv_rdma_create_qp_ex(handle, &extended);
  attr->send_cq = extended.send_cq;
  attr->recv_cq = extended.recv_cq;
  attr->srq = extended.srq;
  attr->cap = extended.cap;
  return result;
}

HV_EXPORT void hv_rdma_destroy_qp(rdma_cm_id* id) {
  if (id->qp) {
    // A program need not leave its groups, but an attached QP cannot be destroyed.
    std::vector<Id::Group> groups;
    with_id(id, [&](Id& member) { groups = member.groups(); });
    for (const Id::Group& group : groups) {
      const auto gid = std::bit_cast<ibv_gid>(group.address);
      if (!group.send_only) ibv_detach_mcast(id->qp, &gid, 0);
    }
    ibv_destroy_qp(std::exchange(id->qp, nullptr));
  }
  destroy_cqs(*id);
}

HV_EXPORT int hv_rdma_create_srq_ex(rdma_cm_id* handle, ibv_srq_init_attr_ex* attr) {
  const int refused = status([&] {
    const Id& id = with_device(handle);
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE)) {
      refuse(EINVAL,
             {Reason::kMissingAttribute, "comp_mask", attr->comp_mask, IBV_SRQ_INIT_ATTR_TYPE});
    }
    if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_PD) || !attr->pd) attr->pd = id.pd;
    attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
  });
  ibv_srq* srq = refused == 0 ? ibv_create_srq_ex(handle->verbs, attr) : nullptr;
  if (!srq) return -1;
  handle->srq = srq;
  return 0;
}

HV_EXPORT int hv_rdma_create_srq(rdma_cm_id* handle, ibv_pd* pd, ibv_srq_init_attr* attr) {
  ibv_srq_init_attr_ex extended{attr->srq_context, attr->attr,
                                IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD, IBV_SRQT_BASIC, pd};
  const int result = hv_rdma_create_srq_ex(handle, &extended);
  attr->attr = extended.attr;
  return result;
}

HV_EXPORT void hv_rdma_destroy_srq(rdma_cm_id* id) {
  if (id->srq) ibv_destroy_srq(std::exchange(id->srq, nullptr));
}

HV_EXPORT void hv_rdma_destroy_ep(rdma_cm_id* id) {
  hv_rdma_destroy_qp(id);
  hv_rdma_destroy_srq(id);
  hv_rdma_destroy_id(id);
}

HV_EXPORT int hv_rdma_create_ep(rdma_cm_id** made, rdma_addrinfo* where, ibv_pd* pd,
                                ibv_qp_init_attr* attr) {
  if (!made || !where) return refusal(EINVAL, {Reason::kBadValue, "a null id or res"}), -1;
  rdma_cm_id* handle = nullptr;
  if (create_id(nullptr, &handle, nullptr, where->ai_port_space, where->ai_qp_type) != 0) return -1;
  const bool passive = where->ai_flags & RAI_PASSIVE;
  if (attr) attr->qp_type = handle->qp_type;
  if (passive ? hv_rdma_bind_addr(handle, where->ai_src_addr) != 0
              : hv_rdma_resolve_addr(handle, where->ai_src_addr, where->ai_dst_addr, 0) != 0 ||
                    hv_rdma_resolve_route(handle, 0) != 0 ||
                    (attr && hv_rdma_create_qp(handle, pd, attr) != 0)) {
    const int error = errno;
    hv_rdma_destroy_ep(handle);
    return errno = error, -1;
  }
  if (passive && pd) handle->pd = pd;
  if (passive && attr) static_cast<Id*>(handle)->qp_for_requests = *attr;
  *made = handle;
  return 0;
}

HV_EXPORT int hv_rdma_get_request(rdma_cm_id* handle, rdma_cm_id** made) {
  const int refused = with_id(handle, [](Id& id) {
    if (!id.own_channel) refuse(EINVAL, {Reason::kWrongState, "an id that has a channel"});
    id.require_listening();
  });
  if (refused != 0 || complete(handle) != 0) return -1;
  rdma_cm_event* request = std::exchange(handle->event, nullptr);
  request->id->event = request;
  std::optional<ibv_qp_init_attr> attr = static_cast<Id*>(handle)->qp_for_requests;
  if (attr && hv_rdma_create_qp(request->id, handle->pd, &*attr) != 0) {
    const int error = errno;
    hv_rdma_destroy_id(request->id);
    return errno = error, -1;
  }
  *made = request->id;
  return 0;
}

}  // namespace hv::abi
