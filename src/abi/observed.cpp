// Wrappers for the data path's verbs, used only when there are observers. They record which verb is
// running, and let --fault fail it.
#include "abi/entry.hpp"
#include "verbs/qp.hpp"

namespace hv::abi {
namespace {

// The unwrapped functions, which are the same in every context.
struct {
  os::Relaxed<decltype(ibv_context_ops::post_send)> post_send;
  os::Relaxed<decltype(ibv_context_ops::post_recv)> post_recv;
  os::Relaxed<decltype(ibv_context_ops::post_srq_recv)> post_srq_recv;
  os::Relaxed<decltype(ibv_context_ops::poll_cq)> poll_cq;
  os::Relaxed<decltype(ibv_context_ops::req_notify_cq)> req_notify_cq;
} plain;

void require_own(ibv_context* context) {
  if (inherited(context)) refuse(EINVAL, verbs::kInherited);
}

verbs::Qp& object_of(ibv_qp* qp) { return verbs::Qp::of(qp); }
verbs::Srq& object_of(ibv_srq* srq) { return *static_cast<verbs::Srq*>(srq); }

template <class Op, class Queue, class Request>
int observed_post(Verb verb, const Op& post, Queue* queue, Request* wr, Request** bad_wr) {
  int result = 0;
  const auto work = [&] {
    require_own(queue->context);
    verbs::Call::current->object = &object_of(queue);
    result = post(queue, wr, bad_wr);
    if (verbs::call_observer) check::posted(object_of(queue), wr, result ? *bad_wr : nullptr);
    if constexpr (std::is_same_v<Request, ibv_recv_wr>)
      verbs::Context::of(queue->context).driver.observers.tell(&verbs::Observer::posted_receives);
  };
  const int error = status(work, verb);
  if (error != 0) *bad_wr = wr;
  return error != 0 ? error : result;
}

}  // namespace

void add_observed_ops(verbs_context& verbs) {
  ibv_context_ops& ops = verbs.context.ops;
  plain.post_send =
      std::exchange(ops.post_send, [](ibv_qp* qp, ibv_send_wr* wr, ibv_send_wr** bad) {
        return observed_post("ibv_post_send", plain.post_send, qp, wr, bad);
      });
  plain.post_recv =
      std::exchange(ops.post_recv, [](ibv_qp* qp, ibv_recv_wr* wr, ibv_recv_wr** bad) {
        return observed_post("ibv_post_recv", plain.post_recv, qp, wr, bad);
      });
  plain.post_srq_recv =
      std::exchange(ops.post_srq_recv, [](ibv_srq* srq, ibv_recv_wr* wr, ibv_recv_wr** bad) {
        return observed_post("ibv_post_srq_recv", plain.post_srq_recv, srq, wr, bad);
      });
  plain.poll_cq = std::exchange(ops.poll_cq, [](ibv_cq* cq, int most, ibv_wc* wcs) {
    int count = 0;
    const int error = status([&] { count = plain.poll_cq(cq, most, wcs); }, "ibv_poll_cq");
    return error != 0 ? -error : count;
  });
  plain.req_notify_cq = std::exchange(ops.req_notify_cq, [](ibv_cq* cq, int solicited) {
    int result = 0;
    const int error =
        status([&] { require_own(cq->context), result = plain.req_notify_cq(cq, solicited); },
               "ibv_req_notify_cq");
    return error != 0 ? error : result;
  });
}

}  // namespace hv::abi
