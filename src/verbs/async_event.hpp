// What an asynchronous event is about.
#pragma once

#include <infiniband/verbs.h>

namespace hv::verbs {

// The member of ibv_async_event::element that holds. None does for a port's or the device's event.
enum class EventElement { kNone, kCq, kSrq, kQp };

// Covers the events that this device raises.
constexpr EventElement element_of(ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_CQ_ERR:
      return EventElement::kCq;
    case IBV_EVENT_SRQ_ERR:
    case IBV_EVENT_SRQ_LIMIT_REACHED:
      return EventElement::kSrq;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_COMM_EST:
    case IBV_EVENT_SQ_DRAINED:
    case IBV_EVENT_QP_LAST_WQE_REACHED:
      return EventElement::kQp;
    default:
      return EventElement::kNone;
  }
}

}  // namespace hv::verbs
