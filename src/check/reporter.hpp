// Sends a process's findings to the command, each once and at once, and counts their repeats.
#pragma once

#include <functional>

#include "base/fault.hpp"
#include "check/finding.hpp"
#include "check/options.hpp"
#include "check/stacks.hpp"
#include "os/fd.hpp"
#include "os/mapping.hpp"

namespace hv::check {

// Findings that agree in all of this are repeats.
struct Cause {
  Rule rule;
  Site site;
  Fault fault;
  bool mild = false;  // A note, whatever the rule's usual level.
};

std::string process_name(pid_t pid);
// As in "process 4312 (client)".
std::string describe_process(pid_t pid);

// Thread-safe. Its callers may hold any lock.
class Reporter {
 public:
  explicit Reporter(const Options& options);

  // `describe` gives the message and the details. It is not called for a repeat.
  template <class Describe>
  void report(const Cause& cause, Describe describe) {
    if (const std::optional<size_t> slot = count(cause)) send(cause, *slot, describe());
  }

  Detail detail(std::string label, std::string text, std::string action, Site site) {
    return {std::move(label), std::move(text), std::move(action), stacks.text(site)};
  }

  Detail call_detail(Site site) {
    return detail("call", "in " + describe_process(getpid()), "made", site);
  }

  // At exit. Waits for a collector of our own, and tells whether that has shown an error.
  bool finish();

  Stacks stacks;

 private:
  using Key = std::tuple<Rule, bool, Site, Reason, const char*>;

  [[nodiscard]] Level level_of(const Cause& cause) const;
  std::optional<size_t> count(const Cause& cause);
  void send(const Cause& cause, size_t slot, Finding finding);
  bool deliver(const std::string& bytes);
  void start_collector();

  const Options& options_;
  std::mutex counting_;
  std::map<Key, size_t> slots_;
  os::Fd tally_fd_;
  os::Mapping tally_;

  std::mutex sending_;
  os::Fd socket_;
  bool own_collector_ = false;
  bool errors_ = false;
};

}  // namespace hv::check
