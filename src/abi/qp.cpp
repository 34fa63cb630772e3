// Queue pairs and shared receive queues.
#include "device/qp.hpp"

#include "abi/entry.hpp"

namespace hv::abi {
namespace {

using device::Qp;
using device::Srq;

template <class Request>
int refuse_list(Request* wr, Request** bad_wr) {
  *bad_wr = wr;
  return refuse_inherited();
}

int post_send(ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
  return inherited(qp->context) ? refuse_list(wr, bad_wr) : Qp::of(qp).post_send(wr, bad_wr);
}

int post_recv(ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  return inherited(qp->context) ? refuse_list(wr, bad_wr) : Qp::of(qp).post_recv(wr, bad_wr);
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  return inherited(srq->context) ? refuse_list(wr, bad_wr)
                                 : static_cast<Srq*>(srq)->post(wr, bad_wr);
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* init) {
  return pointer([&] { return usable(context).make<Qp>(*init).base(); });
}

}  // namespace

void add_qp_slots(verbs_context& verbs) {
  verbs.context.ops.post_send = post_send;
  verbs.context.ops.post_recv = post_recv;
  verbs.context.ops.post_srq_recv = post_srq_recv;
  verbs.create_qp_ex = create_qp_ex;
}

HV_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  ibv_qp_init_attr_ex extended = extend(*init, pd);
  ibv_qp* qp = create_qp_ex(pd->context, &extended);
  init->cap = extended.cap;
  return qp;
}

HV_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  return Qp::of(qp).builder() ? &Qp::of(qp).ex : nullptr;
}

HV_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask) {
  return status([&] {
    device::Call& call = *device::Call::current;
    call.qp = &usable(Qp::of(qp));
    if (mask & IBV_QP_STATE) call.next_state = std::bit_cast<uint32_t>(attr->qp_state);
    call.qp->modify(*attr, mask);
  });
}

HV_EXPORT int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int, ibv_qp_init_attr* init) {
  return status([&] { usable(Qp::of(qp)).query(*attr, *init); });
}

HV_EXPORT int ibv_destroy_qp(ibv_qp* qp) { return destroy(Qp::of(qp)); }

HV_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  return pointer([&]() -> ibv_srq* {
    return &usable(pd->context)
                .make<Srq>(*static_cast<device::Pd*>(pd), init->attr, init->srq_context);
  });
}

HV_EXPORT int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* attr, int mask) {
  return status([&] { usable(*static_cast<Srq*>(srq)).modify(*attr, mask); });
}

HV_EXPORT int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* attr) {
  return status([&] { *attr = usable(*static_cast<Srq*>(srq)).query(); });
}

HV_EXPORT int ibv_destroy_srq(ibv_srq* srq) { return destroy(*static_cast<Srq*>(srq)); }

}  // namespace hv::abi
