#include "check/reporter.hpp"

#include "base/cluster_variables.hpp"
#include "check/reasons.hpp"
#include "os/format.hpp"

namespace hv::check {
namespace {

// Past this many, a process's findings differ only by rule and level. The other slots are for
// those.
constexpr size_t kMaxDistinct = Tally::kSlots - 2 * kRules.size();

// True for a refusal that is how programs learn what a device has: no query tells of an optional
// verb, of the limit on inline data, or of which addresses have RDMA. Some stacks also post
// receives until the queue is full.
bool is_probe(const Cause& cause) {
  const std::string_view subject = cause.fault.subject;
  return cause.rule == Rule::kRefusedCall &&
         (cause.fault.reason == Reason::kUnsupported || subject == "max_inline_data" ||
          subject == "an unused GID index" || cause.fault.reason == Reason::kQueueFull ||
          (cause.fault.reason == Reason::kNoRoute && subject.ends_with("among the port's GIDs")));
}

// True for a CM call that came just after the peer had ended the connection, which no program can
// prevent.
bool lost_a_race(const Cause& cause) {
  return cause.rule == Rule::kRefusedCall && cause.fault.reason == Reason::kPeerMissing &&
         cause.fault.subject == std::string_view("the id's connection");
}

}  // namespace

std::string describe_process(pid_t pid) {
  const std::string host = cluster_host();
  return os::format("process {} ({}){}{}", pid, process_name(pid), host.empty() ? "" : " on ",
                    host);
}

Level Reporter::level_of(const Cause& cause) const {
  const auto rule = static_cast<size_t>(cause.rule);
  return options_.levels.at(rule).value_or(cause.mild ? Level::kNote : kRules.at(rule).level);
}

std::optional<size_t> Reporter::count(const Cause& cause) {
  const std::lock_guard held(counting_);
  Key key{cause.rule, cause.mild, cause.site, cause.fault.reason, cause.fault.subject};
  if (slots_.size() >= kMaxDistinct && !slots_.contains(key))
    key = {cause.rule, cause.mild, 0, {}, nullptr};
  const auto [entry, added] = slots_.try_emplace(key, slots_.size());
  count_up(collector_.tally().repeats.at(entry->second));
  return added ? std::optional(entry->second) : std::nullopt;
}

Finding Reporter::labelled(const Cause& cause, Level level, Finding finding) {
  const bool is_error = level == Level::kError;
  finding.rule = kRules.at(static_cast<size_t>(cause.rule)).id;
  finding.level = is_error ? "error" : "note";
  finding.reason = reason_id(cause.fault.reason);
  const bool probe = !is_error && is_probe(cause);
  if (probe || (!is_error && (cause.routine || lost_a_race(cause)))) finding.routine = "1";
  // A library probes for one feature from many call stacks, and the first says enough.
  finding.identity = os::format("{} {} {} {} {}", finding.rule, finding.level, finding.reason,
                                cause.fault.subject, probe ? "" : stacks.text(cause.site));
  return finding;
}

void Reporter::send(const Cause& cause, size_t slot, Finding finding) {
  finding.slot = std::to_string(slot);
  collector_.send(labelled(cause, level_of(cause), std::move(finding)));
}

Hang Reporter::suspect_hang(const Cause& cause, const std::function<Finding()>& describe) {
  // With --allow the rule gives no errors, and with --deny its note was one already.
  if (options_.levels.at(static_cast<size_t>(cause.rule))) return nullptr;
  Finding finding = labelled(cause, Level::kError, describe());
  finding.message += "; this lasted until the process ended";
  return collector_.post_mortem.add_hang(from_this_process(std::move(finding)));
}

void Reporter::note_chaos(size_t kind, Site site, const std::function<Finding()>& describe) {
  if (collector_.post_mortem.repeat_chaos(kind, site)) return;
  const Cause cause{Rule::kFailedUnderChaos};
  collector_.post_mortem.add_chaos(kind, site,
                                   from_this_process(labelled(cause, level_of(cause), describe())));
}

}  // namespace hv::check
