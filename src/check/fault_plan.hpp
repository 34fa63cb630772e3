// Parses the value of --fault, a list of specs of the form [DEVICE:]WHAT[=VALUE][@WHEN].
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/devices.hpp"
#include "os/clock.hpp"

namespace hv::check {

// One spec. It is constant once parsed.
struct FaultSpec {
  // The kinds before kRequest need peers to reach this process by packets.
  enum class Kind {
    kDrop,
    kDuplicate,
    kReorder,
    kDelay,
    kPortDown,
    kDeviceFatal,
    kPowerLoss,
    kRequest,
    kVerb,
  };

  // The spec fires on an occasion that meets all of these conditions.
  struct When {
    uint64_t first = 1;
    uint64_t last = UINT64_MAX;
    std::optional<os::Duration> after;
    double chance = 1;
  };

  Kind kind;
  std::string_view verb;
  uint64_t opcodes = 0;  // For kRequest: one bit for each ibv_wr_opcode.
  int result = 0;        // An errno, or a completion's status.
  std::optional<os::Duration> duration;
  When when;
  std::string device;  // In lower case. Empty for all devices.

  [[nodiscard]] bool applies_to(const DeviceInfo& info) const {
    return device.empty() || device == normalized(info.name);
  }
};

struct FaultPlan {
  // Throws a BadSetting that names the bad spec. Commas separate the specs.
  static FaultPlan parse(std::string_view text);

  [[nodiscard]] bool has(FaultSpec::Kind kind) const;

  // Throws BadSetting if a spec names a device that the settings lack.
  void require_devices(const Settings& settings) const;

  std::vector<FaultSpec> specs;
  std::optional<uint64_t> seed;
};

}  // namespace hv::check
