#include "timeline.hpp"

#include <infiniband/verbs.h>

#include <cstring>
#include <deque>
#include <iostream>
#include <set>

#include "arrows.hpp"
#include "base/cm_event_names.hpp"
#include "check/names.hpp"
#include "os/format.hpp"

namespace hv::cli {
namespace {

using check::name_of;
using Event = Trace::Event;
using EventKind = check::TraceRecord::Kind;

constexpr auto kAsyncEventNames = std::to_array<std::string_view>(
    {"CQ_ERR", "QP_FATAL", "QP_REQ_ERR", "QP_ACCESS_ERR", "COMM_EST", "SQ_DRAINED", "PATH_MIG",
     "PATH_MIG_ERR", "DEVICE_FATAL", "PORT_ACTIVE", "PORT_ERR", "LID_CHANGE", "PKEY_CHANGE",
     "SM_CHANGE", "SRQ_ERR", "SRQ_LIMIT_REACHED", "QP_LAST_WQE_REACHED", "CLIENT_REREGISTER",
     "GID_CHANGE"});
static_assert(kAsyncEventNames.size() == IBV_EVENT_GID_CHANGE + 1);

std::string qp_name(uint32_t qpn) { return os::format("QP {:#x}", qpn); }
std::string status_name(int32_t status) { return name_of(check::kStatuses, status); }
// As text, since JSON readers round numbers above 2^53, and a wr_id is often a pointer or a mask.
std::string wr_id_text(uint64_t wr_id) { return os::format("{:#x}", wr_id); }

// Follows each request from its post to its poll.
class Timeline {
 public:
  Timeline(TraceEventFile& file, bool complete) : file_(file), arrows_(file, complete) {}

  // In the order of time. The event must outlast this object.
  void add(const Event& event);
  // Draws the requests that were never polled, up to `time`.
  void end(uint64_t time);

 private:
  struct OpenSend {
    const Event* post;
    const Event* finish = nullptr;
  };
  // A process's SRQ handle, or else its name for a QP's own receive queue.
  using ReceiveQueueId = std::tuple<pid_t, uint32_t, uint32_t>;
  struct OpenReceives {
    uint32_t qpn = 0;  // Unknown until a record has both this and the queue's name.
    std::map<uint32_t, const Event*> by_wqe;
  };

  Mark mark(const Event& event, const std::string& track, const char* category,
            const std::string& name, Json args = {});
  Mark mark_qp(const Event& event, const char* category, const std::string& name, Json args = {});
  void mark_cq(const Event& event, const std::string& name);

  std::deque<OpenSend>& sends_of(const Event& event) { return sends_[{event.pid, event.qpn}]; }
  OpenSend* find_send(const Event& event);
  OpenReceives& receives_of(const Event& event);

  void post_send(const Event& event);
  void finish_send(const Event& event);
  void poll_send(const Event& event);
  void poll_receive(const Event& event);
  void discard_requests(const Event& event);
  void add_async_event(const Event& event);
  void draw_send(const OpenSend& send, uint64_t end, const char* how);
  void draw_receive(const Event& post, uint32_t qpn, uint64_t end, const char* how,
                    const Event* poll = nullptr);

  TraceEventFile& file_;
  Arrows arrows_;
  std::map<std::pair<pid_t, uint32_t>, std::deque<OpenSend>> sends_;  // By process and QP number.
  std::map<ReceiveQueueId, OpenReceives> receives_;
};

Mark Timeline::mark(const Event& event, const std::string& track, const char* category,
                    const std::string& name, Json args) {
  const Mark made{file_.track(event.pid, track), event.time};
  file_.add_mark(made, category, name, std::move(args));
  return made;
}

Mark Timeline::mark_qp(const Event& event, const char* category, const std::string& name,
                       Json args) {
  return mark(event, qp_name(event.qpn), category, name, std::move(args));
}

void Timeline::mark_cq(const Event& event, const std::string& name) {
  Json args;
  args["qp"] = os::format("{:#x}", event.qpn);
  args["wr_id"] = wr_id_text(event.wr_id);
  mark(event, os::format("CQ {}", event.cq), "poll",
       event.status == IBV_WC_SUCCESS ? name : name + ": " + status_name(event.status),
       std::move(args));
}

Timeline::OpenSend* Timeline::find_send(const Event& event) {
  std::deque<OpenSend>& open = sends_of(event);
  const uint32_t place = open.empty() ? 0 : event.index - open.front().post->index;
  return place < open.size() ? &open[place] : nullptr;
}

Timeline::OpenReceives& Timeline::receives_of(const Event& event) {
  OpenReceives& open = receives_[{event.pid, event.srq, event.rq}];
  if (event.qpn != 0 && event.srq == 0) open.qpn = event.qpn;
  return open;
}

void Timeline::post_send(const Event& event) {
  Json args;
  args["wr_id"] = wr_id_text(event.wr_id);
  args["bytes"] = event.length;
  args["to"] = os::format("{:#x}", event.peer_qpn);
  const Mark posted = mark_qp(event, "post", name_of(check::kOpcodes, event.code), std::move(args));
  if (event.message != 0) arrows_.sent(event, posted);
  sends_of(event).push_back({&event});
}

void Timeline::finish_send(const Event& event) {
  OpenSend* send = find_send(event);
  const bool dropped = event.kind == EventKind::kSendDropped;
  if (dropped) mark_qp(event, "fault", "dropped");
  if (!send) return;
  if (!dropped) send->finish = &event;
  if (dropped || event.status != IBV_WC_SUCCESS) arrows_.lost(*send->post, send->post->time);
}

// Selective signaling: a poll retires the unsignaled requests before its own too.
void Timeline::poll_send(const Event& event) {
  const OpenSend* polled = find_send(event);
  mark_cq(event, polled ? name_of(check::kOpcodes, polled->post->code) : "request");
  if (!polled) return;
  std::deque<OpenSend>& open = sends_of(event);
  for (bool last = false; !last; open.pop_front()) {
    last = &open.front() == polled;
    draw_send(open.front(), event.time, last ? "polled" : "retired by a later request's poll");
  }
}

void Timeline::poll_receive(const Event& event) {
  const char* name = event.code == IBV_WC_RECV_RDMA_WITH_IMM ? "RECV of an immediate" : "RECV";
  mark_cq(event, name);
  if (const auto post = receives_of(event).by_wqe.extract(event.index))
    draw_receive(*post.mapped(), event.qpn, event.time, "polled", &event);
  if (event.message == 0) return;
  Json args;
  args["wr_id"] = wr_id_text(event.wr_id);
  args["bytes"] = event.length;
  args["from"] = os::format("{:#x}", event.peer_qpn);
  arrows_.received(event, mark_qp(event, "receive", name, std::move(args)));
}

void Timeline::discard_requests(const Event& event) {
  for (const OpenSend& send : std::exchange(sends_of(event), {}))
    draw_send(send, event.time, "discarded");
  if (event.srq != 0) return;
  for (const auto& [wqe, post] : std::exchange(receives_of(event).by_wqe, {}))
    draw_receive(*post, event.qpn, event.time, "discarded");
}

void Timeline::add_async_event(const Event& event) {
  const std::string track = event.qpn != 0   ? qp_name(event.qpn)
                            : event.cq != 0  ? os::format("CQ {}", event.cq)
                            : event.srq != 0 ? os::format("SRQ {}", event.srq)
                                             : "link";
  mark(event, track, "event", "IBV_EVENT_" + name_of(kAsyncEventNames, event.code));
}

void Timeline::draw_send(const OpenSend& send, uint64_t end, const char* how) {
  const Event& post = *send.post;
  Json args;
  args["wr_id"] = wr_id_text(post.wr_id);
  args["bytes"] = post.length;
  args["end"] = how;
  if (send.finish) {
    args["status"] = status_name(send.finish->status);
    args["finished_after_ns"] = send.finish->time - post.time;
  }
  const std::string qp = qp_name(post.qpn);
  file_.add_span({file_.track(post.pid, qp), post.time}, end, "request",
                 qp + " " + name_of(check::kOpcodes, post.code), std::move(args));
}

void Timeline::draw_receive(const Event& post, uint32_t qpn, uint64_t end, const char* how,
                            const Event* poll) {
  if (post.srq == 0 && qpn == 0) return;
  Json args;
  args["wr_id"] = wr_id_text(post.wr_id);
  args["room"] = post.length;
  args["end"] = how;
  if (poll) {
    args["status"] = status_name(poll->status);
    args["bytes"] = poll->length;
  }
  const std::string queue = post.srq != 0 ? os::format("SRQ {}", post.srq) : qp_name(qpn);
  file_.add_span({file_.track(post.pid, queue), post.time}, end, "request", queue + " RECV",
                 std::move(args));
}

void Timeline::add(const Event& event) {
  switch (event.kind) {
    case EventKind::kQpCreated:
      receives_of(event);
      mark_qp(event, "state", "created", {{"type", name_of(check::kQpTypes, event.qp_type)}});
      break;
    case EventKind::kQpState:
      mark_qp(event, "state", name_of(check::kQpStates, event.code));
      break;
    case EventKind::kQpReset:
      discard_requests(event);
      break;
    case EventKind::kQpDestroyed:
      discard_requests(event);
      mark_qp(event, "state", "destroyed");
      break;
    case EventKind::kSendPosted:
      post_send(event);
      break;
    case EventKind::kSendRetried:
      mark_qp(event, "fault", event.code != 0 ? "RNR retry" : "retry");
      break;
    case EventKind::kSendDropped:
    case EventKind::kSendFinished:
      finish_send(event);
      break;
    case EventKind::kSendPolled:
      poll_send(event);
      break;
    case EventKind::kReceivePosted:
      receives_of(event).by_wqe[event.index] = &event;
      break;
    case EventKind::kReceivePolled:
      poll_receive(event);
      break;
    case EventKind::kPacketRejected:
      mark_qp(event, "fault", "rejected a peer's " + name_of(check::kOpcodes, event.code));
      break;
    case EventKind::kCqArmed:
      mark(event, os::format("CQ {}", event.cq), "arm", "armed");
      break;
    case EventKind::kAsyncEvent:
      add_async_event(event);
      break;
    case EventKind::kCmEvent:
      mark(event, "CM", "cm", cm_event_name(event.code),
           {{"status", event.status},
            {"port", event.index},
            {"qp", event.qpn != 0 ? Json(os::format("{:#x}", event.qpn)) : Json()}});
      break;
    case EventKind::kPacketFault:
      mark(event, "link", "fault",
           event.code == 0  ? "packet dropped"
           : event.code > 1 ? "packet duplicated"
                            : "packet delayed",
           {{"delay_us", event.length}});
      break;
  }
}

void Timeline::end(uint64_t time) {
  for (const auto& [qp, open] : sends_) {
    for (const OpenSend& send : open) draw_send(send, time, "never polled");
  }
  for (const auto& [queue, open] : receives_) {
    for (const auto& [wqe, post] : open.by_wqe) draw_receive(*post, open.qpn, time, "never polled");
  }
}

}  // namespace

bool write_timeline(Trace& trace, const std::string& path) {
  const std::vector<Event>& events = trace.latest_events();
  uint64_t start = events.empty() ? UINT64_MAX : events.front().time;
  for (const Trace::Remark& remark : trace.remarks()) start = std::min(start, remark.time);
  const uint64_t dropped = trace.recorded() - events.size();

  TraceEventFile file(path, start, {{"records", events.size()}, {"dropped_records", dropped}});
  std::set<pid_t> drawn;
  Timeline timeline(file, trace.recorded() <= check::kMaxTraceRecords);
  for (const Event& event : events) {
    timeline.add(event);
    drawn.insert(event.pid);
  }
  if (!events.empty()) timeline.end(events.back().time);
  for (const Trace::Remark& remark : trace.remarks()) {
    file.add_mark({file.track(remark.pid, remark.track), remark.time}, remark.category,
                  remark.title, {{"message", remark.message}});
    drawn.insert(remark.pid);
  }
  for (const auto& [pid, process] : trace.processes()) {
    if (drawn.contains(pid)) file.name_process(pid, process.name, process.command);
  }

  if (!file.close()) {
    std::cerr << os::format("hostverbs: cannot write {:?}: {}\n", path, std::strerror(errno));
    return false;
  }
  if (trace.recorded() > check::kMaxTraceRecords) {
    std::cerr << os::format("hostverbs: the trace has the last {} of {} records\n", events.size(),
                            trace.recorded());
  }
  return true;
}

}  // namespace hv::cli
