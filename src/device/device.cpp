#include "device/device.hpp"

#include "device/qp.hpp"

namespace hv::device {
namespace {

Shared& lay_out(const os::Segment& segment, const os::Settings& settings) {
  Shared& shared = *segment.view().at<Shared>(0);
  std::construct_at(&shared.locks);
  shared.identity.pid = getpid();
  shared.identity.memory = settings.memory;
  shared.identity.layout = kLayoutVersion;
  return shared;
}

template <class T>
T* find(const std::map<uint32_t, T*>& table, uint32_t name) {
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace

Device::Device(const os::Settings& settings, const Profile& chosen)
    : profile(chosen),
      port(settings, profile),
      segment(sizeof(Shared)),
      shared(lay_out(segment, settings)),
      loop(control, shared.locks.alive),
      regions(*this, loop.thread_id(), shared.keys, shared.exports, settings.memory),
      waiters(loop),
      qp_table_(os::Mapping::zeroed(sizeof(QpEntry) * kMaxQp)),
      chores_timer_(loop, [this] { do_chores(); }) {}

[[gnu::noinline]] void Device::later(Notice notice, os::Duration delay) {
  const std::lock_guard lock(chores_lock_);
  if (chores_.count < chores_.notices.size()) {
    chores_.notices[chores_.count++] = notice;
  } else {
    chores_.notices.back() = {Notice::Kind::kEverything};
  }
  const os::Instant due = os::Clock::now() + delay;
  if (due < chores_.due) chores_timer_.set(chores_.due = due);
}

void Device::do_chores() {
  std::unique_lock lock(chores_lock_);
  const Chores chores = std::exchange(chores_, {});
  lock.unlock();
  for (const Notice& notice : std::span(chores.notices).first(chores.count)) attend(notice);
}

[[gnu::noinline]] void Device::announce_receives() {
  const os::Duration left = os::Instant(next_waking_) - os::Clock::now();
  left > os::Duration() ? later({Notice::Kind::kPosted}, left) : wake_senders();
}

// A crowd that is woken for each receive would leave the program no time to post more.
void Device::wake_senders() {
  constexpr os::Duration kPausePerSender = std::chrono::microseconds(50);
  constexpr unsigned kLargestCrowd = 20;
  const unsigned woken = std::min(link_->wake_requesters(), kLargestCrowd);
  if (woken > 1) next_waking_ = os::Clock::now() + (woken - 1) * kPausePerSender;
}

bool Device::await_requesters(const Picker& picks, os::Instant deadline) {
  std::vector<uint32_t> picked;
  {
    const std::lock_guard lock(control);
    for (const auto& [qpn, qp] : qps) {
      if (picks(*qp)) picked.push_back(qpn);
    }
  }
  return std::ranges::all_of(
      picked, [&](uint32_t qpn) { return link_->await_visitors(Revoked::qp(qpn), deadline); });
}

void Device::shut_out_requesters(const Picker& picks, const std::function<void(bool)>& close) {
  constexpr os::Duration kLongestClosure = std::chrono::milliseconds(2);
  // One that has stopped is awaited with the queue open, so that it holds up no other.
  for (close(true); !await_requesters(picks, os::Clock::now() + kLongestClosure); close(true)) {
    close(false);
    link_->wake_requesters();
    await_requesters(picks);
  }
}

void Device::quiesce(uint32_t lkey) { link_->await_visitors(Revoked::region(lkey)); }

void Device::withdrawn() {}

void Device::attend(Notice notice) {
  switch (notice.kind) {
    case Notice::Kind::kEverything:
      for (const auto& [handle, cq] : cqs) attend_cq(*cq);
      for (const auto& [handle, srq] : srqs) srq->attend();
      for (const auto& [qpn, qp] : qps) qp->attend();
      link_->wake_requesters();
      waiters.try_all();
      break;
    case Notice::Kind::kCq:
      if (Cq* cq = find(cqs, notice.name)) attend_cq(*cq);
      break;
    case Notice::Kind::kQp:
      if (Qp* qp = find(qps, notice.name)) qp->attend();
      break;
    case Notice::Kind::kSrq:
      if (Srq* srq = find(srqs, notice.name)) srq->attend();
      break;
    case Notice::Kind::kPosted:
      wake_senders();
      break;
    case Notice::Kind::kRetry:
      waiters.try_all();
      break;
  }
}

void Device::attend_cq(Cq& cq) {
  if (cq.attend_in_order()) return;
  for (const auto& [qpn, qp] : qps) qp->lose(cq);
}

void Device::announce(ibv_event_type event) {
  for (Context* context : contexts) {
    context->events.push(context->port_events, {{.port_num = kPort}, event});
  }
}

void Device::forget_peer(queue::Token token) {
  for (const auto& [handle, cq] : cqs) cq->forget(token);
  for (const auto& [handle, srq] : srqs) {
    srq->repost([&](queue::Token taker, uint32_t) { return taker == token; });
  }
  for (const auto& [qpn, qp] : qps) qp->forget(token);
  // It may have died just before it would have told us of something.
  attend({Notice::Kind::kEverything});
}

}  // namespace hv::device
