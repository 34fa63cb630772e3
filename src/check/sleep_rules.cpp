#include "check/sleep_rules.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include "check/names.hpp"
#include "check/reasons.hpp"

namespace hv::check {
namespace {

constexpr int kLooks = 8;
constexpr os::Duration kLookInterval = verbs::kLongWait / kLooks;

}  // namespace

SleepRules::SleepRules(verbs::Driver& driver, Reporter& reporter)
    : driver_(driver), reporter_(reporter), timer_(driver.loop, [this] { tick(); }) {}

// The caller holds the state's mutex.
void SleepRules::keep_ticking() {
  if (!std::exchange(state_->ticking, true)) timer_.set(os::Clock::now() + kLookInterval);
}

std::shared_ptr<void> SleepRules::watch(verbs::Channel& channel) {
  if (channel.has_events() || (fcntl(channel.fd, F_GETFL) & O_NONBLOCK)) return nullptr;
  const Site site = reporter_.stacks.here();
  const std::lock_guard held(state_->mutex);
  for (const auto& [cq, left] : state_->leftovers) {
    if (cq->events() == &channel) report_missed(*cq, left, site);
  }
  auto& sleepers = state_->sleepers;
  const auto place = sleepers.insert(sleepers.end(), {&channel, site});
  keep_ticking();
  return {&*place, [state = state_, place](void*) {
            const std::lock_guard awake(state->mutex);
            state->sleepers.erase(place);
          }};
}

void SleepRules::leave_behind(verbs::Cq& cq, uint32_t count) {
  const Site site = reporter_.stacks.here();
  const std::lock_guard held(state_->mutex);
  state_->leftovers[&cq] = {count, site, os::Clock::now()};
  keep_ticking();
}

void SleepRules::forget(verbs::Cq& cq) {
  const std::lock_guard held(state_->mutex);
  state_->leftovers.erase(&cq);
}

void SleepRules::report_missed(const verbs::Cq& cq, const Leftovers& left, Site asleep_at) {
  if (!cq.armed()) return;
  reporter_.report({Rule::kMissedNotification, left.armed_at}, [&] {
    Finding finding{
        fmt::format(
            "the program sleeps while a CQ holds {} from before it was armed, which raise no event",
            counted(left.count, "completion")),
        {reporter_.detail("cq", fmt::format("CQ {}, {}", cq.handle, describe_process(getpid())),
                          "armed", left.armed_at)}};
    if (asleep_at != 0)
      finding.details.push_back(
          reporter_.detail("wait", "in ibv_get_cq_event", "called", asleep_at));
    finding.details.push_back(
        help("after ibv_req_notify_cq, poll until the CQ is empty, and only then sleep"));
    return finding;
  });
}

void SleepRules::tick() {
  const os::Instant now = os::Clock::now();
  const std::lock_guard held(state_->mutex);
  // This finds a program that sleeps in poll or epoll.
  std::erase_if(state_->leftovers, [&](const auto& entry) {
    if (now < entry.second.since + verbs::kLongWait) return false;
    report_missed(*entry.first, entry.second, 0);
    return true;
  });
  for (Sleeper& sleeper : state_->sleepers) {
    uint64_t unarmed = 0;
    bool attended = false;
    for (const auto& [handle, cq] : driver_.objects.cqs) {
      if (cq->events() != sleeper.channel) continue;
      ++unarmed;
      attended |= cq->armed() || cq->was_polled;  // Another thread may poll first, and arm later.
    }
    if (attended || unarmed == 0) sleeper.unarmed_looks = 0;
    if (sleeper.unarmed_looks++ != kLooks) continue;
    reporter_.report({Rule::kWaitUnarmed, sleeper.site}, [&] {
      return Finding{
          fmt::format(
              "ibv_get_cq_event has blocked for a second on a channel that has {}, and none armed",
              counted(unarmed, "CQ")),
          {reporter_.call_detail(sleeper.site),
           help("call ibv_req_notify_cq before the first wait, and again after each event")}};
    });
  }
  for (const auto& [handle, cq] : driver_.objects.cqs) cq->was_polled = false;
  state_->ticking = false;
  if (!state_->sleepers.empty() || !state_->leftovers.empty()) keep_ticking();
}

}  // namespace hv::check
