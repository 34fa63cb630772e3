// Completion queues and their channels, and asynchronous events.
#include "verbs/cq.hpp"

#include "abi/entry.hpp"
#include "verbs/async_event.hpp"
#include "verbs/qp.hpp"

namespace hv::abi {
namespace {

using verbs::Cq;

int req_notify_cq(ibv_cq* cq, int solicited_only) {
  if (inherited(cq->context)) return refuse_inherited();
  // ibv_req_notify_cq is on the data path, so it checks the CQ's handle without the look-up in
  // verbs::Handle.
  if (cq->handle != Cq::of(cq).number())
    return refusal(EINVAL, {Reason::kOverwritten, Cq::kKind, reinterpret_cast<uintptr_t>(cq)},
                   "ibv_req_notify_cq");
  Cq::of(cq).arm(solicited_only != 0);
  return 0;
}

int next_poll(ibv_cq_ex* handle) {
  Cq& cq = *static_cast<Cq*>(handle);
  if (cq.poll(1, &cq.current, &cq.current_ticks) == 0) return ENOENT;
  cq.status = cq.current.status;
  cq.wr_id = cq.current.wr_id;
  return 0;
}

void end_poll(ibv_cq_ex* cq) { static_cast<Cq*>(cq)->reading.unlock(); }

int start_poll(ibv_cq_ex* cq, ibv_poll_cq_attr* attr) {
  if (inherited(cq->context)) return refuse_inherited();
  if (attr && attr->comp_mask != 0) {
    return refusal(EINVAL, {Reason::kBadValue, "comp_mask", attr->comp_mask});
  }
  static_cast<Cq*>(cq)->reading.lock();
  const int error = next_poll(cq);
  if (error != 0) end_poll(cq);
  return error;
}

template <auto Field, class Result>
Result read_field(ibv_cq_ex* cq) {
  return static_cast<Cq*>(cq)->current.*Field;
}

uint64_t read_ticks(ibv_cq_ex* cq) { return static_cast<Cq*>(cq)->current_ticks; }

uint64_t read_wallclock(ibv_cq_ex* cq) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  return now.count() - (os::ticks() - read_ticks(cq));
}

ibv_cq_ex* create_cq_ex(ibv_context* context, ibv_cq_init_attr_ex* attr) {
  return pointer([&]() -> ibv_cq_ex* {
    require_supported("wc_flags", attr->wc_flags, IBV_WC_STANDARD_FLAGS | verbs::kTimestampFlags);
    require_supported("comp_mask", attr->comp_mask,
                      IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD);
    if (attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS) {
      require_supported("flags", attr->flags, IBV_CREATE_CQ_ATTR_SINGLE_THREADED);
    }
    Cq& cq = usable(context).make<Cq>(*attr);
    cq.start_poll = start_poll;
    cq.next_poll = next_poll;
    cq.end_poll = end_poll;
    cq.read_opcode = read_field<&ibv_wc::opcode>;
    cq.read_vendor_err = read_field<&ibv_wc::vendor_err>;
    cq.read_byte_len = read_field<&ibv_wc::byte_len>;
    cq.read_imm_data = read_field<&ibv_wc::imm_data>;
    cq.read_qp_num = read_field<&ibv_wc::qp_num>;
    cq.read_src_qp = read_field<&ibv_wc::src_qp>;
    cq.read_wc_flags = read_field<&ibv_wc::wc_flags>;
    cq.read_slid = read_field<&ibv_wc::slid>;
    cq.read_sl = read_field<&ibv_wc::sl>;
    cq.read_dlid_path_bits = read_field<&ibv_wc::dlid_path_bits>;
    cq.read_completion_ts = read_ticks;
    cq.read_completion_wallclock_ns = read_wallclock;
    return &cq;
  });
}

verbs::Object* subject_of(const ibv_async_event& event) {
  switch (verbs::element_of(event.event_type)) {
    case verbs::EventElement::kCq:
      return &Cq::of(event.element.cq);
    case verbs::EventElement::kSrq:
      return static_cast<verbs::Srq*>(event.element.srq);
    case verbs::EventElement::kQp:
      return &verbs::Qp::of(event.element.qp);
    default:
      return nullptr;
  }
}

}  // namespace

void disown_cq_ops(verbs_context& verbs) {
  verbs.context.ops.poll_cq = [](ibv_cq*, int, ibv_wc*) {
    return -refuse_inherited("ibv_poll_cq");
  };
}

void add_cq_ops(verbs_context& verbs) {
  verbs.context.ops.poll_cq = Cq::poll_cq;
  verbs.context.ops.req_notify_cq = req_notify_cq;
  verbs.create_cq_ex = create_cq_ex;
}

HV_EXPORT ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  return pointer([&]() -> ibv_comp_channel* { return &usable(context).make<verbs::Channel>(); });
}

HV_EXPORT int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  return destroy<verbs::Channel>(channel);
}

HV_EXPORT ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user_context,
                                ibv_comp_channel* channel, int vector) {
  return pointer([&] {
    const ibv_cq_init_attr_ex init{static_cast<uint32_t>(entries), user_context, channel,
                                   static_cast<uint32_t>(vector)};
    return usable(context).make<Cq>(init).base();
  });
}

HV_EXPORT int ibv_resize_cq(ibv_cq* cq, int entries) {
  return status([&] { usable<Cq>(cq).resize(entries); });
}

HV_EXPORT int ibv_destroy_cq(ibv_cq* cq) { return destroy<Cq>(cq); }

// ibv_get_cq_event and ibv_get_async_event are cancellation points, so no function around their
// waits may be noexcept.

HV_EXPORT int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user_context) {
  verbs::Channel* events = nullptr;
  std::vector<std::shared_ptr<void>> watches;
  const int error = status([&] {
    events = &usable<verbs::Channel>(channel);
    for (const auto& observer : events->driver().observers) {
      watches.push_back(observer->sleeping_on(*events));
    }
  });
  if (error != 0) return -1;
  Cq* event = events->next_event();
  if (!event) return -1;
  *cq = event->base();
  *user_context = event->cq_context;
  return 0;
}

HV_EXPORT int ibv_get_async_event(ibv_context* context, ibv_async_event* into) {
  if (status([&] { usable(context); }) != 0) return -1;
  const std::optional<ibv_async_event> event = verbs::Context::of(context).events.pop();
  if (!event) return -1;
  *into = *event;
  if (event->event_type == IBV_EVENT_QP_LAST_WQE_REACHED) {
    verbs::Qp::of(event->element.qp)
        .observers.tell(&verbs::QpObserver::event_fetched, event->event_type);
  }
  return 0;
}

HV_EXPORT void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  if (!inherited(cq->context)) Cq::of(cq).acknowledge(count);
}

HV_EXPORT void ibv_ack_async_event(ibv_async_event* event) {
  verbs::Object* subject = subject_of(*event);
  if (subject && !subject->owner().inherited()) {
    verbs::acknowledge(subject->owner().events, subject->async_events, 1, *subject, "asynchronous");
  }
}

}  // namespace hv::abi
