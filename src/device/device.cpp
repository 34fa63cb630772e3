#include "device/device.hpp"

#include "device/qp.hpp"
#include "device/window.hpp"

namespace hv::device {
namespace {

Shared& lay_out(const os::Segment& segment, const os::Settings& settings) {
  Shared& shared = *segment.view().at<Shared>(0);
  std::construct_at(&shared.alive);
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
      loop(control, shared.alive),
      regions(*this, loop.thread_id(), shared.keys, shared.exports, settings.memory),
      waiters(loop),
      stragglers(loop),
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
  return std::ranges::all_of(picked, [&](uint32_t qpn) {
    return link_->await_hazards(Revoked::qp(qpn), deadline, Grace::Stopped::kAwait).over;
  });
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

void Device::quiesce(uint32_t lkey) {
  const os::InLibrary in_library;
  const os::NoCancel no_cancel;
  if (os::has_interrupted_library()) [[unlikely]] {
    // As when a handler of Ctrl-C exits, and destructors free the buffers. This very thread may
    // hold a hazard pointer, or any lock. Payloads are left to be placed with care, as a
    // straggler's are. Pairs with KeyEntry::accepts_payload() and Scatter::place().
    if (mr::KeyEntry* entry = shared.keys.find(lkey))
      entry->stragglers.fetch_add(1, std::memory_order_seq_cst);
    link_->await_hazards(Revoked::region(lkey), os::kNever, Grace::Stopped::kCancelOwnToo);
    return;
  }
  for (const uint32_t rkey : windows_of(*this, lkey)) link_->await_hazards(Revoked::window(rkey));
  place_payloads(lkey, link_->await_hazards(Revoked::region(lkey)).stragglers);
}

void Device::absorb_all() {
  for (const auto& [handle, cq] : cqs) {
    const std::lock_guard held(cq->lock);
    cq->absorb();
  }
}

// After the MR's grace period.
void Device::place_payloads(uint32_t lkey, std::vector<Straggler> left_behind) {
  mr::KeyEntry* entry = shared.keys.find(lkey);
  if (!entry) return;
  // Relaxed: a sender marks the entry before its hazard pointer ends, and the count is ours.
  const uint32_t marked = entry->payload_cq.load(std::memory_order_relaxed);
  const bool unsure = entry->stragglers.load(std::memory_order_relaxed) != 0;
  if (marked == 0 && !unsure && left_behind.empty()) return;
  std::unique_lock held(control);
  if (marked == mr::KeyEntry::kManyCqs || unsure) {
    absorb_all();
  } else if (Cq* cq = find(cqs, marked)) {
    const std::lock_guard queue(cq->lock);
    cq->absorb();
  }
  if (left_behind.empty()) return;

  // From now on senders leave no payload for this entry, and those that come are placed with care.
  // Pairs with KeyEntry::accepts_payload() and Scatter::place().
  entry->stragglers.fetch_add(1, std::memory_order_seq_cst);
  stragglers.add({.requesters = std::move(left_behind), .ended = [this, entry] {
                    absorb_all();
                    entry->stragglers.fetch_sub(1, std::memory_order_seq_cst);
                  }});
  {
    const Unlocked meanwhile(held);
    link_->await_hazards(Revoked::region(lkey));
  }
  absorb_all();  // Waits, too, for a poller that is placing one without care.
}

void Device::withdrawn() { link_->broadcast({Notice::Kind::kWithdrawn}); }

void Device::attend(Notice notice) {
  switch (notice.kind) {
    case Notice::Kind::kEverything:
      for (const auto& [handle, cq] : cqs) attend_cq(*cq);
      for (const auto& [number, channel] : channels) channel->attend();
      for (const auto& [handle, srq] : srqs) srq->attend();
      for (const auto& [qpn, qp] : qps) qp->attend();
      link_->wake_requesters();
      waiters.retry_all();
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
    case Notice::Kind::kPayloads:
      if (Cq* cq = find(cqs, notice.name)) attend_cq(*cq);
      link_->wake_requesters();
      break;
    case Notice::Kind::kChannel:
      if (Channel* channel = find(channels, notice.name)) channel->attend();
      break;
    case Notice::Kind::kPosted:
      wake_senders();
      break;
    case Notice::Kind::kRetry:
      waiters.retry_all();
      break;
    default:
      break;
  }
}

void Device::attend_cq(Cq& cq) {
  if (cq.attend()) return;
  for (const auto& [qpn, qp] : qps) qp->lose(cq);
}

void Device::reopen_paths(uint32_t block) {
  for (const auto& [qpn, qp] : qps) qp->reopen_path(block);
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
  stragglers.sweep();
  // It may have died just before it would have told us of something.
  attend({Notice::Kind::kEverything});
}

}  // namespace hv::device
