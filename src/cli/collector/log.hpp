// Shows findings on stderr and in the report, each once, and sums up the run.
#pragma once

#include <set>

#include "check/finding.hpp"
#include "os/fd.hpp"
#include "suppressions.hpp"
#include "symbols.hpp"

namespace hv::cli {

// The collector has one thread, so nothing here or in the rest of this folder takes a lock.
class Log {
 public:
  // The findings of one rule at one level.
  struct Total {
    uint64_t places = 0;
    uint64_t times = 0;
  };

  // `report` is a path, or empty.
  Log(const std::string& report, Suppressions suppressions);

  struct Added {
    Total& total;  // The caller adds to its `times` once it knows them.
    bool shown;
  };
  Added add(check::Finding finding);

  // Shows the routine notes, which add() holds back.
  void show_routine_notes();
  // `remarks` are further lines, without their indent.
  void show_summary(const std::vector<std::string>& remarks) const;

  [[nodiscard]] uint64_t count(std::string_view level) const;
  [[nodiscard]] bool report_is_whole() const { return report_is_whole_; }

 private:
  bool is_suppressed(const check::Finding& finding);
  void show(const check::Finding& finding);
  void write_report(const check::Finding& finding);

  os::Fd report_;
  bool report_is_whole_ = true;
  Suppressions suppressions_;
  Symbols symbols_;
  std::set<std::string> shown_;                                  // The findings' identities.
  std::map<std::pair<std::string, std::string>, Total> totals_;  // By level and rule.
  Total suppressed_;
  Total routine_;
  std::vector<check::Finding> held_notes_;
};

}  // namespace hv::cli
