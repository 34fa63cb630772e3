#include "arrows.hpp"

#include <infiniband/verbs.h>

namespace hv::cli {

// An XRC receive names the QP that passed the message on, and its own number is the SRQ's.
Arrows::Route Arrows::route_of_send(const check::TraceRecord& send) {
  if (send.qp_type == IBV_QPT_XRC_SEND) return {send.peer_qpn, send.srq};
  return {send.qpn, send.peer_qpn};
}

void Arrows::sent(const check::TraceRecord& send, const Mark& mark) {
  if (send.qp_type == IBV_QPT_RC) {
    numbered_.insert_or_assign({route_of_send(send), send.message}, mark);
  } else if (complete_) {
    backlogs_[route_of_send(send)].sends.emplace(mark.time, mark);
  }
}

void Arrows::lost(const check::TraceRecord& send, uint64_t posted) {
  if (send.qp_type == IBV_QPT_RC || send.message == 0) return;
  Backlog& backlog = backlogs_[route_of_send(send)];
  backlog.sends.extract(posted);
  join_if_even(backlog);
}

void Arrows::received(const check::TraceRecord& receive, const Mark& mark) {
  const Route route{receive.peer_qpn, receive.qpn};
  if (receive.qp_type == IBV_QPT_RC) {
    if (const auto send = numbered_.extract({route, receive.message}))
      file_.add_arrow(send.mapped(), mark);
  } else if (Backlog& backlog = backlogs_[route]; !backlog.sends.empty()) {
    backlog.receives.push_back(mark);
    join_if_even(backlog);
  }
}

void Arrows::join_if_even(Backlog& backlog) {
  if (backlog.sends.size() != backlog.receives.size()) return;
  auto receive = backlog.receives.begin();
  for (const auto& [time, send] : backlog.sends) file_.add_arrow(send, *receive++);
  backlog = {};
}

}  // namespace hv::cli
