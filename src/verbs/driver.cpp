#include "verbs/driver.hpp"

#include "verbs/mw.hpp"
#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

shm::SegmentHeader& lay_out(const os::Segment& segment, const Settings& settings) {
  shm::SegmentHeader& shared = *segment.view().at<shm::SegmentHeader>(0);
  std::construct_at(&shared.alive);
  shared.identity.pid = getpid();
  shared.identity.memory = settings.memory;
  shared.identity.layout = shm::kLayoutVersion;
  return shared;
}

template <class T>
T* find(const std::map<uint32_t, T*>& table, uint32_t name) {
  const auto found = table.find(name);
  return found == table.end() ? nullptr : found->second;
}

}  // namespace

Driver::Driver(const Settings& settings, const Profile& chosen)
    : profile(chosen),
      port(settings, profile),
      segment(sizeof(shm::SegmentHeader)),
      shared(lay_out(segment, settings)),
      loop(control, shared.alive),
      regions(*this, loop.thread_id(), shared.keys, shared.exports, settings.memory),
      waiters(loop),
      stragglers(loop),
      qp_table_(os::Mapping::zeroed(sizeof(QpEntry) * kMaxQp)),
      deferred_timer_(loop, [this] { run_deferred(); }) {}

[[gnu::noinline]] void Driver::defer(WakeUp wake_up, os::Duration delay) {
  const std::lock_guard lock(deferred_lock_);
  if (deferred_.count < deferred_.wake_ups.size()) {
    deferred_.wake_ups[deferred_.count++] = wake_up;
  } else {
    deferred_.wake_ups.back() = {WakeUp::Kind::kEverything};
  }
  const os::Instant due = os::Clock::now() + delay;
  if (due < deferred_.due) deferred_timer_.set(deferred_.due = due);
}

void Driver::run_deferred() {
  std::unique_lock lock(deferred_lock_);
  const DeferredWakeUps deferred = std::exchange(deferred_, {});
  lock.unlock();
  for (const WakeUp& wake_up : std::span(deferred.wake_ups).first(deferred.count)) attend(wake_up);
}

[[gnu::noinline]] void Driver::announce_receives() {
  const os::Duration left = os::Instant(next_waking_) - os::Clock::now();
  left > os::Duration() ? defer({WakeUp::Kind::kPosted}, left) : wake_senders();
}

// A crowd that is woken for each receive would leave the program no time to post more.
void Driver::wake_senders() {
  constexpr os::Duration kPausePerSender = std::chrono::microseconds(50);
  constexpr unsigned kLargestCrowd = 20;
  const unsigned woken = std::min(link_->wake_requesters(), kLargestCrowd);
  if (woken > 1) next_waking_ = os::Clock::now() + (woken - 1) * kPausePerSender;
}

bool Driver::await_requesters(const Picker& picks, os::Instant deadline) {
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

void Driver::shut_out_requesters(const Picker& picks, const std::function<void(bool)>& close) {
  constexpr os::Duration kLongestClosure = std::chrono::milliseconds(2);
  // One that has stopped is awaited with the queue open, so that it holds up no other.
  for (close(true); !await_requesters(picks, os::Clock::now() + kLongestClosure); close(true)) {
    close(false);
    link_->wake_requesters();
    await_requesters(picks);
  }
}

void Driver::quiesce(uint32_t lkey) {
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

void Driver::absorb_all() {
  for (const auto& [handle, cq] : cqs) {
    const std::lock_guard held(cq->lock);
    cq->absorb();
  }
}

// After the MR's grace period.
void Driver::place_payloads(uint32_t lkey, std::vector<Straggler> left_behind) {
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

void Driver::withdrawn() { link_->broadcast({WakeUp::Kind::kWithdrawn}); }

void Driver::attend(WakeUp wake_up) {
  switch (wake_up.kind) {
    case WakeUp::Kind::kEverything:
      for (const auto& [handle, cq] : cqs) attend_cq(*cq);
      for (const auto& [number, channel] : channels) channel->attend();
      for (const auto& [handle, srq] : srqs) srq->attend();
      for (const auto& [qpn, qp] : qps) qp->attend();
      link_->wake_requesters();
      waiters.retry_all();
      break;
    case WakeUp::Kind::kCq:
      if (Cq* cq = find(cqs, wake_up.name)) attend_cq(*cq);
      break;
    case WakeUp::Kind::kQp:
      if (Qp* qp = find(qps, wake_up.name)) qp->attend();
      break;
    case WakeUp::Kind::kSrq:
      if (Srq* srq = find(srqs, wake_up.name)) srq->attend();
      break;
    case WakeUp::Kind::kPayloads:
      if (Cq* cq = find(cqs, wake_up.name)) attend_cq(*cq);
      link_->wake_requesters();
      break;
    case WakeUp::Kind::kChannel:
      if (Channel* channel = find(channels, wake_up.name)) channel->attend();
      break;
    case WakeUp::Kind::kPosted:
      wake_senders();
      break;
    case WakeUp::Kind::kRetry:
      waiters.retry_all();
      break;
    default:
      break;
  }
}

void Driver::attend_cq(Cq& cq) {
  if (cq.attend()) return;
  for (const auto& [qpn, qp] : qps) qp->lose(cq);
}

void Driver::reopen_paths(uint32_t block) {
  for (const auto& [qpn, qp] : qps) qp->reopen_path(block);
}

void Driver::announce(ibv_event_type event) {
  for (Context* context : contexts) {
    context->events.push(context->port_events, {{.port_num = kPort}, event});
  }
}

void Driver::forget_peer(queue::Token token) {
  for (const auto& [handle, cq] : cqs) cq->forget(token);
  for (const auto& [handle, srq] : srqs) {
    srq->repost([&](queue::Token taker, uint32_t) { return taker == token; });
  }
  for (const auto& [qpn, qp] : qps) qp->forget(token);
  stragglers.sweep();
  // It may have died just before it would have told us of something.
  attend({WakeUp::Kind::kEverything});
}

}  // namespace hv::verbs
