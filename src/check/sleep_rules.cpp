#include "check/sleep_rules.hpp"

#include <fcntl.h>

#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

constexpr int kLooks = 8;
constexpr os::Duration kLookInterval = verbs::kLongWait / kLooks;

constexpr const char* kArmingRemedy =
    "call ibv_req_notify_cq before the first wait, and again after each event";

// 0 if another thread is using the CQ. Waiting for its lock would break the order of locks.
uint32_t completions_in(verbs::Cq& cq) {
  const std::unique_lock held(cq.lock, std::try_to_lock);
  if (!held) return 0;
  cq.absorb();
  return cq.count();
}

}  // namespace

SleepRules::SleepRules(verbs::Driver& driver, Reporter& reporter)
    : reporter_(reporter), timer_(driver.loop, [this] { tick(); }) {}

void SleepRules::keep_ticking() {
  if (!std::exchange(state_->ticking, true)) timer_.set(os::Clock::now() + kLookInterval);
}

std::shared_ptr<SleepRules::WatchedCq> SleepRules::watch(verbs::Cq& cq) {
  const std::lock_guard held(state_->mutex);
  const auto place = state_->cqs.emplace(cq.events(), cq);
  keep_ticking();
  return {&place->second, [state = state_, place](WatchedCq*) {
            const std::lock_guard gone(state->mutex);
            state->cqs.erase(place);
          }};
}

void SleepRules::attended(WatchedCq& watched) {
  if (!watched.was_polled) watched.was_polled = true;
  if (!watched.is_reported) [[likely]]
    return;
  const std::lock_guard held(state_->mutex);
  watched.is_reported = false;
  watched.hang.reset();
}

std::shared_ptr<void> SleepRules::watch(verbs::Channel& channel) {
  if (channel.has_events() || (fcntl(channel.fd, F_GETFL) & O_NONBLOCK)) return nullptr;
  const Site site = reporter_.stacks.here();
  const std::lock_guard held(state_->mutex);
  auto& sleepers = state_->sleepers;
  const auto place = sleepers.insert(sleepers.end(), {&channel, site});
  for (auto [entry, end] = state_->cqs.equal_range(&channel); entry != end; ++entry) {
    const WatchedCq& watched = entry->second;
    if (watched.leftovers == 0 || !watched.cq.armed()) continue;
    reporter_.report({Rule::kMissedNotification, watched.armed_at},
                     [&] { return describe_leftovers(watched, &*place); });
  }
  return {&*place, [state = state_, place](void*) {
            const std::lock_guard awake(state->mutex);
            state->sleepers.erase(place);
          }};
}

const SleepRules::Sleeper* SleepRules::sleeper_on(const verbs::Channel* channel) const {
  const auto found = std::ranges::find(state_->sleepers, channel, &Sleeper::channel);
  return found == state_->sleepers.end() ? nullptr : &*found;
}

Finding SleepRules::describe_leftovers(const WatchedCq& watched, const Sleeper* sleeper) {
  const uint32_t count = watched.leftovers;
  Finding finding{
      os::format("{} while a CQ holds {} from before it was armed, which raise{} no event",
                 sleeper ? "the program sleeps" : "a second has passed with no poll",
                 counted(count, "completion"), count == 1 ? "s" : ""),
      {describe_object(reporter_, watched.cq)}};
  // The first detail has the finding's own stack.
  Detail& cq = finding.details.front();
  const Detail created{"", "", cq.action, cq.stack};
  cq = reporter_.detail(cq.label, cq.text, "armed", watched.armed_at);
  finding.details.push_back(created);
  if (sleeper)
    finding.details.push_back(
        reporter_.detail("wait", "in ibv_get_cq_event", "called", sleeper->site));
  finding.details.push_back(
      help("after ibv_req_notify_cq, poll until the CQ is empty, and only then sleep"));
  return finding;
}

Finding SleepRules::describe_unarmed(const WatchedCq& watched, uint32_t completions) {
  Finding finding{os::format("a CQ with a channel holds {}, and {}, so the channel stays silent",
                             counted(completions, "completion"),
                             watched.was_ever_armed    ? "was not armed again after its last event"
                             : watched.was_ever_polled ? "was never armed"
                                                       : "was never armed or polled"),
                  {describe_object(reporter_, watched.cq)}};
  if (watched.was_ever_armed)
    finding.details.push_back(reporter_.detail("", "", "last armed", watched.armed_at));
  finding.details.push_back(help(kArmingRemedy));
  return finding;
}

void SleepRules::look_at(Sleeper& sleeper) {
  constexpr size_t kMostListed = 4;
  const auto [first, end] = state_->cqs.equal_range(sleeper.channel);
  // Another thread may poll first, and arm later.
  const bool attended = std::any_of(first, end, [](const auto& entry) {
    return entry.second.cq.armed() || entry.second.was_polled;
  });
  if (attended || first == end) {
    sleeper.unarmed_looks = 0;
    sleeper.hang.reset();
  }
  if (sleeper.unarmed_looks++ != kLooks) return;
  // A note while the wait lasts, since a thread that is busy now may still arm a CQ.
  const Cause cause{Rule::kWaitUnarmed, sleeper.site, {}, true};
  const auto describe = [&, first = first, end = end] {
    Finding finding{
        os::format(
            "ibv_get_cq_event has blocked for a second on a channel that has {}, and none armed",
            counted(std::distance(first, end), "CQ")),
        {reporter_.call_detail(sleeper.site)}};
    for (auto entry = first; entry != end && finding.details.size() <= kMostListed; ++entry)
      finding.details.push_back(describe_object(reporter_, entry->second.cq));
    finding.details.push_back(help(kArmingRemedy));
    return finding;
  };
  sleeper.hang = reporter_.suspect_hang(cause, describe);
  reporter_.report(cause, describe);
}

void SleepRules::look_at(WatchedCq& watched) {
  verbs::Cq& cq = watched.cq;
  const bool armed = cq.armed();
  const bool polled = watched.was_polled;
  watched.was_polled = false;
  if (polled || (armed && watched.leftovers == 0) || cq.events()->has_events()) {
    watched.neglected_looks = 0;
    watched.is_reported = false;
    watched.hang.reset();
    return;
  }
  if (watched.is_reported || ++watched.neglected_looks % kLooks != 0) return;

  const Sleeper* sleeper = sleeper_on(cq.events());
  if (armed) {
    const Cause cause{Rule::kMissedNotification, watched.armed_at};
    const auto describe = [&] { return describe_leftovers(watched, sleeper); };
    watched.hang = reporter_.suspect_hang(cause, describe);
    if (!sleeper) reporter_.report(cause, describe);  // A sleeper's call has reported it.
  } else {
    // A sleeper that no CQ can wake gets a finding of its own.
    const uint32_t completions = sleeper && sleeper->unarmed_looks > 1 ? 0 : completions_in(cq);
    if (completions == 0) return;
    const Cause cause{Rule::kWaitUnarmed, cq.mark, {}, true};
    const auto describe = [&] { return describe_unarmed(watched, completions); };
    // A program that polls and never arms does not use the channel, unless it is seen to sleep on
    // it.
    if (watched.was_ever_armed || !watched.was_ever_polled || sleeper)
      watched.hang = reporter_.suspect_hang(cause, describe);
    // A program that has used the CQ before is more likely busy elsewhere than stuck.
    if (!watched.was_ever_armed && !watched.was_ever_polled) reporter_.report(cause, describe);
  }
  watched.is_reported = true;
}

void SleepRules::tick() {
  const std::lock_guard held(state_->mutex);
  for (Sleeper& sleeper : state_->sleepers) look_at(sleeper);
  for (auto& [channel, watched] : state_->cqs) look_at(watched);
  state_->ticking = false;
  if (!state_->cqs.empty()) keep_ticking();
}

}  // namespace hv::check
