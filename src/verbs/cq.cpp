#include "verbs/cq.hpp"

#include "verbs/qp.hpp"

namespace hv::verbs {
namespace {

using queue::Arm;
using queue::Completion;
using queue::CompletionRing;
using queue::Cqe;

CompletionRing::Storage storage_for(Driver& driver, int64_t entries) {
  if (entries < 1) refuse(EINVAL, {Reason::kBelowLimit, "cqe", static_cast<uint64_t>(entries), 1});
  const Profile& profile = driver.profile;
  require_at_most("cqe", entries, profile.max_cqe);
  const auto asked = static_cast<uint32_t>(entries);
  return {driver.segment, asked, profile.rounds_up_caps ? profile.max_cqe : asked};
}

Pd* parent_domain_of(const ibv_cq_init_attr_ex& init) {
  if (!(init.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD)) return nullptr;
  Pd* domain = &known<Pd>(init.parent_domain);
  if (!domain->is_parent()) refuse(EINVAL, {Reason::kBadValue, "a plain PD as parent_domain"});
  return domain;
}

}  // namespace

Cq::Cq(Context& opened, const ibv_cq_init_attr_ex& init)
    : ibv_cq_ex{opened.handle(), init.channel, init.cq_context},
      Object(opened, kKind),
      channel_(*this, known_or_null<Channel>(init.channel)),
      parent_domain_(*this, parent_domain_of(init)),
      number_(driver().objects.cq_handles),
      ring_(storage_for(driver(), static_cast<int32_t>(init.cqe)), number_,
            channel_ ? channel_->number() : 0),
      stamped_(init.wc_flags & kTimestampFlags),
      source_lid_(device().info.lid),
      table_entry_(driver().objects.cqs, number_, this) {
  require_at_most("comp_vector", init.comp_vector, kCompVectors - 1);
  handle = number_;
  cqe = static_cast<int>(ring_.capacity());
  for (const auto& observer : driver().observers) observers.add(observer->observe(*this));
  withholds_ = std::ranges::any_of(observers, &CqObserver::withholds);
  one_by_one_ = observers || stamped_;
  if (stamped_) ring_.ask_for_stamps();
}

void Cq::retire() {
  if (observers) attend();  // So that the observers hear of an overrun that nobody has noticed.
  if (!channel_) return;
  const std::lock_guard held(lock);
  disarm();
  channel_->close(source_);
}

void Cq::await_acknowledgements() {
  if (channel_) await_acknowledged(*channel_, source_, "CQ");
  Object::await_acknowledgements();
}

void Cq::acknowledge(unsigned events) {
  if (channel_) verbs::acknowledge(*channel_, source_, events, *this, "CQ");
}

uint32_t Cq::visible() const {
  uint32_t withheld = 0;
  for (const auto& observer : observers) withheld = std::max(withheld, observer->withheld());
  return count() - withheld;
}

[[gnu::noinline]] void Cq::absorb() {
  assert(lock.is_locked());
  ring_.absorb(CompletionRing::kAll, [&](const queue::CqRingEntry& entry, Completion& completion) {
    return accept(entry, completion);
  });
}

void Cq::purge(Qp& qp) {
  absorb();
  const uint16_t index = index_of(qp.number());
  const auto discard = [&](const Completion& completion) {
    qp.observers.tell(&QpObserver::discarded, completion);
    qp.retire_request(completion);
  };
  if (!withholds_) return ring_.purge_qp(index, discard);
  // The observer knows withheld completions by their places, so this purge leaves no holes.
  uint32_t kept = 0;
  ring_.purge([&](const Completion& completion) {
    if (index_of(completion.cqe.qp_tag) != index) return ++kept, false;
    observers.tell(&CqObserver::removing, kept);
    discard(completion);
    return true;
  });
}

[[gnu::noinline]] void Cq::notify(const Cqe& fields) {
  withholds_ ? observers.tell(&CqObserver::event_due) : wake(fields);
}

void Cq::wake(const Cqe& fields) {
  const bool solicited = fields.status != 0 || (fields.flags & Cqe::kSolicited);
  const queue::Arming seen = ring_.arming();
  if (seen.armed() && !seen.wants(solicited)) {
    // An arming has only the low bits of its position, so renew it before the head gets 2^31 ahead.
    if (ring_.is_far_past(seen)) driver().background.defer({WakeUp::Kind::kCq, number_});
    return;
  }
  // A sender may claim the event first, and disarm() then gives kNo.
  if (disarm() != Arm::kNo) channel_->raise(source_);
}

// Disarms the CQ, and returns what it was still armed for.
Arm Cq::disarm() {
  if (!may_be_armed_) return Arm::kNo;
  may_be_armed_ = false;
  const queue::Arming before = ring_.disarm();
  if (before.state == Arm::kFiring) channel_->expect_bit(source_, before.bit);
  if (!before.armed()) return Arm::kNo;
  if (before.bit != 0) channel_->return_bit(source_, before.bit);
  return before.state;
}

// Arms a CQ that is disarmed.
void Cq::rearm(Arm wanted) {
  if (wanted == Arm::kNo) return;
  may_be_armed_ = true;
  // Bit 0 makes senders leave the event to this process, whose observers must see every event.
  ring_.arm(wanted, observers ? 0 : channel_->lend_bit(source_));
}

void Cq::arm(bool solicited_only) {
  if (!channel_) return;
  const os::InLibrary in_library;
  observers.tell(&CqObserver::arming);
  {
    const std::lock_guard held(lock);
    absorb();  // CQEs from before the call raise no event.
    rearm(std::max(disarm(), solicited_only ? Arm::kSolicited : Arm::kAny));
    observers.tell(&CqObserver::armed);
    absorb();
    observers.tell(&CqObserver::absorbed, false);
  }
  if (waiting.size() != 0) waiting.retry_next(true);
  if (Poller* poller = driver().poller) poller->expect_sleep();
}

[[gnu::noinline]] void Cq::announce(Completion& added) {
  if (stamped_) added.ticks = os::ticks();
  if (may_be_armed_) notify(added.cqe);
}

[[gnu::noinline]] void Cq::note_overrun() {
  observers.tell(&CqObserver::overran);
  if (!std::exchange(overrun_noted_, true)) driver().background.defer({WakeUp::Kind::kCq, number_});
}

bool Cq::attend() {
  const std::lock_guard held(lock);
  absorb();
  // Arm anew, for two reasons. A sender that has claimed the event may never signal it. And senders
  // wake us only once for each arming, even if that CQE raised no event.
  rearm(disarm());
  absorb();
  observers.tell(&CqObserver::absorbed, false);
  overrun_noted_ = false;
  if (ring_.overrun() && !std::exchange(overrun_raised_, true)) {
    observers.tell(&CqObserver::overran);
    owner().raise(async_events, {{.cq = base()}, IBV_EVENT_CQ_ERR});
  }
  return !ring_.overrun();
}

void Cq::forget(queue::Token token) {
  const std::lock_guard held(lock);
  absorb();
  ring_.forget(token);
  absorb();
}

void Cq::resize(int64_t entries) {
  const std::lock_guard one_at_a_time(resizing_);
  std::unique_lock control(driver().control);
  CompletionRing::Storage storage = storage_for(driver(), entries);
  const uint32_t size = storage.capacity;
  const auto feeds = [&](const Qp& qp) { return &qp.recv_cq() == this; };
  {
    const Unlocked meanwhile(control);
    driver().revocation.shut_out_requesters(feeds, [&](bool closed) { ring_.close(closed); });
  }

  std::unique_lock held(lock);
  absorb();
  const uint32_t count = ring_.count();
  const bool fits = count <= entries && !ring_.overrun();
  if (fits) {
    const Arm armed_for = disarm();
    ring_.resize(storage);
    if (stamped_) ring_.ask_for_stamps();
    rearm(armed_for);
    cqe = static_cast<int>(size);
    for (const auto& [qpn, qp] : driver().objects.qps) qp->follow_cq(*this);
  } else {
    ring_.close(false);
  }
  held.unlock();
  driver().peers().wake_requesters();
  if (!fits) refuse(EINVAL, {Reason::kBelowLimit, "cqe", static_cast<uint64_t>(entries), count});
  const Unlocked meanwhile(control);
  // Requesters may still read the old ring's `closed` flag.
  driver().revocation.await_requesters(feeds);
}

}  // namespace hv::verbs
