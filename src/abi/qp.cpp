// Queue pairs, shared receive queues and XRC domains.
#include "verbs/qp.hpp"

#include "abi/entry.hpp"
#include "transport/local/fast_path.hpp"
#include "verbs/opened_qp.hpp"

namespace hv::abi {
namespace {

using verbs::OpenedQp;
using verbs::Pd;
using verbs::Qp;
using verbs::Srq;

template <class Request>
int refuse_list(Request* wr, Request** bad_wr, Verb verb = Verb()) {
  *bad_wr = wr;
  return refuse_inherited(verb);
}

int post_srq_recv(ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
  return inherited(srq->context) ? refuse_list(wr, bad_wr)
                                 : static_cast<Srq*>(srq)->post(wr, bad_wr);
}

ibv_qp* make_qp(verbs::Context& context, ibv_qp_init_attr_ex& init) {
  if (init.qp_type == kXrcSrqType)
    refuse(EOPNOTSUPP, {Reason::kUnsupported, "qp_type", init.qp_type});
  return context.make<Qp>(init).base();
}

ibv_qp* create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* init) {
  return pointer([&] { return make_qp(usable(context), *init); });
}

ibv_qp* open_qp(ibv_context* context, ibv_qp_open_attr* attr) {
  return pointer([&] { return OpenedQp::open(usable(context), *attr).base(); });
}

ibv_xrcd* open_xrcd(ibv_context* context, ibv_xrcd_init_attr* attr) {
  return pointer([&]() -> ibv_xrcd* { return &usable(context).make<verbs::Xrcd>(*attr); });
}

int close_xrcd(ibv_xrcd* xrcd) { return destroy<verbs::Xrcd>(xrcd); }

void add_xrc_context(Srq& srq, const ibv_srq_init_attr_ex& init) {
  ibv_qp_init_attr_ex xrc_context{.send_cq = init.cq,
                                  .recv_cq = init.cq,
                                  .srq = &srq,
                                  .qp_type = kXrcSrqType,
                                  .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                                  .pd = init.pd,
                                  .xrcd = init.xrcd};
  try {
    srq.xrc_context = &srq.owner().make<Qp>(xrc_context);
  } catch (const std::exception&) {
    srq.owner().destroy(srq);
    throw;
  }
}

ibv_srq* create_srq_ex(ibv_context* context, ibv_srq_init_attr_ex* init) {
  return pointer([&]() -> ibv_srq* {
    constexpr uint32_t kOfXrc = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    require_supported("comp_mask", init->comp_mask, kOfXrc);
    const uint32_t type =
        init->comp_mask & IBV_SRQ_INIT_ATTR_TYPE ? std::bit_cast<uint32_t>(init->srq_type) : 0;
    require_supported("srq_type", type, IBV_SRQT_XRC);
    const uint32_t needed = type == IBV_SRQT_XRC ? kOfXrc : uint32_t{IBV_SRQ_INIT_ATTR_PD};
    if (needed & ~init->comp_mask)
      refuse(EINVAL, {Reason::kMissingAttribute, "comp_mask", init->comp_mask, needed});
    if (type == IBV_SRQT_XRC && !init->cq) refuse(EINVAL, {Reason::kBadValue, "a null cq"});
    Srq& srq = usable(context).make<Srq>(usable<Pd>(init->pd), init->attr, init->srq_context);
    if (type == IBV_SRQT_XRC) add_xrc_context(srq, *init);
    return &srq;
  });
}

int get_srq_num(ibv_srq* srq, uint32_t* number) {
  return status([&] {
    const Qp* xrc_context = usable<Srq>(srq).xrc_context;
    if (!xrc_context)
      refuse(EOPNOTSUPP, {Reason::kUnsupported, "numbers for SRQs other than XRC SRQs"});
    *number = xrc_context->number();
  });
}

}  // namespace

void disown_qp_ops(verbs_context& verbs) {
  verbs.context.ops.post_send = [](ibv_qp*, ibv_send_wr* wr, ibv_send_wr** bad_wr) {
    return refuse_list(wr, bad_wr, "ibv_post_send");
  };
  verbs.context.ops.post_recv = [](ibv_qp*, ibv_recv_wr* wr, ibv_recv_wr** bad_wr) {
    return refuse_list(wr, bad_wr, "ibv_post_recv");
  };
}

void add_qp_ops(verbs_context& verbs) {
  verbs.context.ops.post_send = transport::FastPath::post_send;
  verbs.context.ops.post_recv = verbs::Rq::post_recv;
  verbs.context.ops.post_srq_recv = post_srq_recv;
  verbs.create_qp_ex = create_qp_ex;
  verbs.open_qp = open_qp;
  verbs.open_xrcd = open_xrcd;
  verbs.close_xrcd = close_xrcd;
  verbs.create_srq_ex = create_srq_ex;
  verbs.get_srq_num = get_srq_num;
}

HV_EXPORT ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* init) {
  ibv_qp_init_attr_ex extended = extend(*init, pd);
  ibv_qp* qp = pointer([&] { return make_qp(usable<Pd>(pd).owner(), extended); });
  init->cap = extended.cap;
  return qp;
}

HV_EXPORT ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) {
  return Qp::of(qp).builder() ? &Qp::of(qp).ex : nullptr;
}

HV_EXPORT int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int mask) {
  return status([&] {
    verbs::Call& call = *verbs::Call::current;
    call.qp = &usable<Qp>(qp);
    if (const OpenedQp* opened = OpenedQp::find(qp)) call.qp = &opened->target();
    if (mask & IBV_QP_STATE) call.next_state = std::bit_cast<uint32_t>(attr->qp_state);
    call.qp->modify(*attr, mask);
    if (call.qp->base() != qp && (mask & IBV_QP_STATE)) qp->state = attr->qp_state;
  });
}

HV_EXPORT int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int, ibv_qp_init_attr* init) {
  return status([&] {
    Qp& queried = usable<Qp>(qp);
    OpenedQp* opened = OpenedQp::find(qp);
    opened ? opened->query_target(*attr, *init) : queried.query(*attr, *init);
  });
}

HV_EXPORT int ibv_destroy_qp(ibv_qp* qp) {
  return status([&] {
    Qp& it = usable<Qp>(qp, kNothingToDestroy);
    it.type() == IBV_QPT_XRC_RECV ? OpenedQp::close(qp) : it.owner().destroy(it);
  });
}

HV_EXPORT ibv_srq* ibv_create_srq(ibv_pd* pd, ibv_srq_init_attr* init) {
  return pointer([&]() -> ibv_srq* {
    Pd& domain = usable<Pd>(pd);
    return &domain.owner().make<Srq>(domain, init->attr, init->srq_context);
  });
}

HV_EXPORT int ibv_modify_srq(ibv_srq* srq, ibv_srq_attr* attr, int mask) {
  return status([&] { usable<Srq>(srq).modify(*attr, mask); });
}

HV_EXPORT int ibv_query_srq(ibv_srq* srq, ibv_srq_attr* attr) {
  return status([&] { *attr = usable<Srq>(srq).query(); });
}

HV_EXPORT int ibv_destroy_srq(ibv_srq* srq) {
  return status([&] {
    Srq& it = usable<Srq>(srq, kNothingToDestroy);
    if (it.xrc_context) it.owner().destroy(*std::exchange(it.xrc_context, nullptr));
    it.owner().destroy(it);
  });
}

}  // namespace hv::abi
