#include "check/cq_rules.hpp"

#include <set>

#include "check/names.hpp"
#include "check/objects.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

constexpr Fault kOverrun{Reason::kCqOverrun, "a CQ"};

}  // namespace

CqRules::CqRules(Checker& checker, verbs::Cq& cq)
    : checker_(checker), cq_(cq), watched_(cq.events() ? checker.sleep.watch(cq) : nullptr) {}

CqRules& CqRules::of(const verbs::Cq& cq) { return cq.observers.find<CqRules>(); }

void CqRules::polling() {
  if (has_purge_) [[unlikely]]
    report_purge();
  if (!watched_) return;
  if (!watched_->was_ever_polled) watched_->was_ever_polled = true;
  checker_.sleep.attended(*watched_);
}

void CqRules::set_leftovers(uint32_t count) { watched_->leftovers = std::min(count, cq_.count()); }

void CqRules::polled(int completions) {
  if (const uint32_t left = watched_ ? uint32_t{watched_->leftovers} : 0; left > 0)
    set_leftovers(left - std::min<uint32_t>(left, completions));
}

void CqRules::armed() {
  watched_->was_ever_armed = true;
  watched_->armed_at = checker_.here();
  set_leftovers(cq_.visible());
  checker_.sleep.attended(*watched_);
}

void CqRules::purged(uint32_t qpn, uint32_t count, bool destroyed, bool was_connected, Site site) {
  if (watched_) set_leftovers(watched_->leftovers);
  purge_ = {qpn, count, destroyed, was_connected, site};
  has_purge_ = true;
}

// Only a program that goes on polling the CQ could meet the purged CQEs on another device.
void CqRules::report_purge() {
  std::unique_lock held(cq_.lock);
  if (!has_purge_) return;
  has_purge_ = false;
  const Purge purge = purge_;
  held.unlock();
  Reporter& reporter = checker_.reporter;
  // Routine: a rejected connection request flushes the receives that were posted for it.
  const Fault fault{.subject = purge.was_connected ? "a connected QP" : "an unconnected QP"};
  reporter.report({Rule::kStaleCompletions, purge.site, fault, false, !purge.was_connected}, [&] {
    const char* action = purge.destroyed ? "destroyed" : "reset";
    return Finding{
        os::format("a QP was {} with {} in a CQ that is still polled; this device removes such "
                   "completions, and some devices still deliver them",
                   action, counted(purge.count, "unpolled completion")),
        {reporter.detail("qp", os::format("QP {:#x}, {}", purge.qpn, describe_process(getpid())),
                         action, purge.site),
         describe_object(reporter, cq_), reporter.detail("", "", "polled", checker_.here()),
         help("move the QP to ERR and poll all of its completions first, or keep what their wr_ids "
              "point to until the CQ is empty")}};
  });
}

void CqRules::overran() {
  if (std::exchange(overrun_reported_, true)) return;
  checker_.reporter.report({Rule::kCqOverrun, cq_.mark, kOverrun},
                           [this] { return describe_overrun(); });
}

Finding CqRules::describe_overrun() {
  constexpr size_t kMostListed = 8;
  Finding finding{"", {describe_object(checker_.reporter, cq_)}};
  uint64_t total = 0;
  std::set<const ibv_srq*> shared_queues;
  const auto add = [&](const verbs::Qp& qp, const char* queue, uint32_t depth) {
    total += depth;
    if (finding.details.size() > kMostListed) return;
    finding.details.push_back(
        {"queue", os::format("{} of {}, depth {}", queue, name_of_qp(qp), depth)});
  };
  const std::lock_guard held(checker_.mutex);
  for (auto [feeder, end] = checker_.feeders.equal_range(&cq_); feeder != end; ++feeder) {
    verbs::Qp& qp = *feeder->second;
    if (&qp.send_cq() == &cq_) add(qp, "send queue", qp.cap().max_send_wr);
    if (&qp.recv_cq() != &cq_) continue;
    if (const auto* srq = static_cast<verbs::Srq*>(qp.base()->srq); !srq) {
      add(qp, "receive queue", qp.cap().max_recv_wr);
    } else if (shared_queues.insert(srq).second) {
      add(qp, "SRQ", srq->receives.shape().depth);
    }
  }
  finding.message = os::format("a CQ of size {} has overrun; the queues that feed it can hold {}",
                               cq_.cqe, counted(total, "request"));
  finding.details.push_back(
      {"result", "IBV_EVENT_CQ_ERR; completions are lost, and its QPs go to error"});
  add_help(finding, kOverrun);
  return finding;
}

}  // namespace hv::check
