// Sends a process's findings to the collector, each once and at once, and counts their repeats.
#pragma once

#include <functional>

#include "base/fault.hpp"
#include "check/collector_client.hpp"
#include "check/stacks.hpp"

namespace hv::check {

// Why a finding is made. Findings with the same rule, site, reason, subject and level are repeats.
struct Cause {
  Rule rule;
  Site site;
  Fault fault;
  bool mild = false;  // A note, whatever the rule's usual level.
  // Correct programs do this all the time, so as a note it is shown only if the run goes wrong.
  bool routine = false;
};

// A process in a finding's words, such as "process 4312 (client)".
std::string describe_process(pid_t pid);

// Thread-safe, and its callers may hold any lock. `counting_` guards the table of repeats.
class Reporter {
 public:
  Reporter(const Options& options, CollectorClient& collector)
      : options_(options), collector_(collector) {}

  // `describe` gives the message and the details. It is not called for a repeat.
  template <class Describe>
  void report(const Cause& cause, Describe describe) {
    if (const std::optional<size_t> slot = count(cause)) send(cause, *slot, describe());
  }

  // For a wait that has lasted long. If it is still going on when its process ends, and the command
  // fails, the collector shows the finding as an error. Keep the result for as long as it lasts.
  Hang suspect_hang(const Cause& cause, const std::function<Finding()>& describe);
  // Keeps an act of chaos as the latest of its kind, for a command that fails.
  void note_chaos(size_t kind, Site site, const std::function<Finding()>& describe);

  Detail detail(std::string label, std::string text, std::string action, Site site) {
    return {std::move(label), std::move(text), std::move(action), stacks.text(site)};
  }

  Detail call_detail(Site site) {
    return detail("call", "in " + describe_process(getpid()), "made", site);
  }

  Stacks stacks;

 private:
  using Key = std::tuple<Rule, bool, Site, Reason, const char*>;

  [[nodiscard]] Level level_of(const Cause& cause) const;
  std::optional<size_t> count(const Cause& cause);
  Finding labelled(const Cause& cause, Level level, Finding finding);
  void send(const Cause& cause, size_t slot, Finding finding);

  const Options& options_;
  CollectorClient& collector_;
  std::mutex counting_;
  std::map<Key, size_t> slots_;  // In Tally::repeats.
};

}  // namespace hv::check
