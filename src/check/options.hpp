// What the settings ask of the checker, chaos, faults and profiles.
#pragma once

#include "base/limits.hpp"
#include "base/profile.hpp"
#include "base/settings.hpp"
#include "check/fault_plan.hpp"
#include "check/rules.hpp"

namespace hv::check {

struct Options {
  // Both throw BadSetting.
  explicit Options(const Settings& settings);
  static void review(const Settings& settings) { const Options unused(settings); }

  [[nodiscard]] bool needs_collector() const { return check || trace || chaos; }
  [[nodiscard]] bool any() const { return needs_collector() || !faults.specs.empty(); }

  bool check = false;
  std::array<std::optional<Level>, kRules.size()> levels;  // Those that the user has changed.
  bool trace = false;
  bool chaos = false;
  std::optional<uint64_t> chaos_seed;
  FaultPlan faults;
  Profile profile;
};

// Short enough to type.
uint64_t random_seed();
std::string seed_message(uint64_t seed);

}  // namespace hv::check
