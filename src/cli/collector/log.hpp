// Shows findings on stderr and in the report, each once, and sums them up.
#pragma once

#include <set>

#include "check/finding.hpp"
#include "os/fd.hpp"
#include "symbols.hpp"

namespace hv::cli {

class Log {
 public:
  // Of one rule, at one level.
  struct Total {
    uint64_t places = 0;
    uint64_t times = 0;
  };

  // `report` is a path, or empty.
  explicit Log(const std::string& report);

  // The caller adds to the result's `times` once it knows them.
  Total& add(const check::Finding& finding);
  void show_summary() const;

  [[nodiscard]] uint64_t count(std::string_view level) const;
  [[nodiscard]] bool report_is_whole() const { return report_is_whole_; }

 private:
  void show(const check::Finding& finding);
  void write_report(const check::Finding& finding);

  os::Fd report_;
  bool report_is_whole_ = true;
  Symbols symbols_;
  std::set<std::string> shown_;                                  // Their identities.
  std::map<std::pair<std::string, std::string>, Total> totals_;  // By level and rule.
};

}  // namespace hv::cli
