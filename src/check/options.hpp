// What the settings ask of the checker, chaos, faults and profiles.
#pragma once

#include "check/fault_plan.hpp"
#include "check/rules.hpp"
#include "device/limits.hpp"
#include "os/settings.hpp"

namespace hv::check {

struct Options {
  // Both throw BadSetting.
  explicit Options(const os::Settings& settings);
  static void review(const os::Settings& settings) { const Options unused(settings); }

  [[nodiscard]] bool any() const { return check || chaos || !faults.specs.empty(); }

  bool check = false;
  std::array<std::optional<Level>, kRules.size()> levels;  // Those that the user has changed.
  bool chaos = false;
  std::optional<uint64_t> chaos_seed;
  FaultPlan faults;
  device::Profile profile;
};

// Short enough to type.
uint64_t random_seed();
std::string seed_notice(uint64_t seed);

}  // namespace hv::check
