// The settings of the checker, the trace, chaos, faults and profiles, parsed and checked.
#pragma once

#include "base/limits.hpp"
#include "base/profile.hpp"
#include "base/settings.hpp"
#include "check/fault_plan.hpp"
#include "check/rules.hpp"

namespace hv::check {

struct Options {
  // The constructor and review() throw BadSetting.
  explicit Options(const Settings& settings);
  static void review(const Settings& settings) { const Options unused(settings); }

  [[nodiscard]] bool needs_collector() const { return check || trace || chaos; }
  [[nodiscard]] bool any() const { return needs_collector() || !faults.specs.empty(); }

  bool check = false;
  std::array<std::optional<Level>, kRules.size()> levels;  // By rule, from --allow and --deny.
  bool trace = false;
  bool chaos = false;
  std::optional<uint64_t> chaos_seed;
  FaultPlan faults;
  Profile profile;
};

// A seed for chaos that is short enough to type.
uint64_t random_seed();
std::string seed_message(uint64_t seed);

}  // namespace hv::check
