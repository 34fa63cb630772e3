#include "base/settings.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/cluster_variables.hpp"
#include "base/limits.hpp"
#include "os/format.hpp"

namespace hv {
namespace {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

os::Address address_from(std::string_view text) {
  const auto address = os::Address::parse(text);
  if (!address) throw BadSetting(os::format("{:?} is not an IPv4 or IPv6 address", text));
  return *address;
}

void parse_address(Settings& settings, const std::string& value) {
  settings.address = address_from(value);
}

// A name becomes a folder of sysfs, and programs split lists of devices at commas and colons.
void check_device_name(std::string_view name) {
  const auto is_alphanumeric = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9');
  };
  const auto is_allowed = [&](char letter) {
    return is_alphanumeric(letter) || letter == '_' || letter == '-' || letter == '.';
  };
  if (name.empty() || name.size() >= IBV_SYSFS_NAME_MAX || !is_alphanumeric(name.front()) ||
      !std::ranges::all_of(name, is_allowed)) {
    throw BadSetting(
        os::format("{:?} is not a device name, which is a letter or digit and then up to {} "
                   "letters, digits, '_', '-' or '.'",
                   name, IBV_SYSFS_NAME_MAX - 2));
  }
}

void add_device(std::vector<NamedDevice>& devices, std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    throw BadSetting(os::format("{:?} is not NAME=ADDRESS, such as mlx5_0=127.0.1.1", text));
  }
  const std::string_view name = trimmed(text.substr(0, equals));
  check_device_name(name);
  const os::Address address = address_from(with_host_number(trimmed(text.substr(equals + 1))));
  if (address.is_unspecified() || address.is_multicast()) {
    throw BadSetting(os::format("{} is not a unicast address", address.text()));
  }
  for (const NamedDevice& other : devices) {
    // --fault ignores letter case.
    if (normalized(other.name) == normalized(name)) {
      throw BadSetting(os::format("two devices are named {}", name));
    }
    if (other.address == address) {
      throw BadSetting(
          os::format("{} and {} both have the address {}", other.name, name, address.text()));
    }
  }
  if (devices.size() == kMaxDevices) {
    throw BadSetting(os::format("there can be at most {} devices", kMaxDevices));
  }
  devices.push_back({std::string(name), address});
}

// Only the command requires that the host has these addresses. A process that starts after one was
// removed finds that device's port down, and the other devices working.
void parse_devices(Settings& settings, const std::string& value) {
  if (settings.address) {
    throw BadSetting("each device has its own address, so HOSTVERBS_ADDRESS must not be set too");
  }
  for (size_t begin = 0, end = 0; begin < value.size(); begin = end + 1) {
    end = std::min(value.find(',', begin), value.size());
    const std::string_view part = trimmed(std::string_view(value).substr(begin, end - begin));
    if (!part.empty()) add_device(settings.devices, part);
  }
}

void parse_memory(Settings& settings, const std::string& value) {
  if (value != "map" && value != "copy" && value != "share") {
    throw BadSetting(os::format("{:?} is not map, copy or share", value));
  }
  settings.memory = value == "map"    ? MemoryMode::kMap
                    : value == "copy" ? MemoryMode::kCopy
                                      : MemoryMode::kShare;
}

template <bool Settings::*kFlag>
void parse_flag(Settings& settings, const std::string& value) {
  settings.*kFlag = value == "1" || value == "yes" || value == "true" || value == "on";
  if (!(settings.*kFlag) && value != "0" && value != "no" && value != "false" && value != "off") {
    throw BadSetting(os::format("{:?} is neither 1 nor 0", value));
  }
}

template <std::string Settings::*kText>
void keep(Settings& settings, const std::string& value) {
  settings.*kText = value;
}

using Form = Setting::Form;

constexpr std::array kSettings{
    Setting{"--address", "HOSTVERBS_ADDRESS", "ADDR",
            "Make this IP address of the host the device's only GID\n"
            "(default: all of them)",
            parse_address, Form::kPlain, "for several addresses, repeat --device NAME=ADDR"},
    Setting{"--device", "HOSTVERBS_DEVICE", "NAME=ADDR",
            "Make a device with this name and IP address, in place of\n"
            "hostverbs0. Repeat it for up to 16 devices",
            parse_devices, Form::kNames},
    Setting{"--memory", "HOSTVERBS_MEMORY", "map|copy|share",
            "map: peers map memory that is shareable already\n"
            "(default). share: page-aligned allocations become\n"
            "shareable too, and a forked child lacks them. copy:\n"
            "peers map nothing",
            parse_memory},
    Setting{"--wire", "HOSTVERBS_WIRE", nullptr,
            "Send RoCEv2 packets even to peers on this host, which\n"
            "need this option too",
            parse_flag<&Settings::wire>},
    Setting{"--doorbell", "HOSTVERBS_DOORBELL", nullptr,
            "On the wire, hand each RC request to the background\n"
            "thread instead of sending it at once. Slower; it shows\n"
            "what direct push saves",
            parse_flag<&Settings::doorbell>},
    Setting{"--pcap", "HOSTVERBS_PCAP", "FILE",
            "Record the packets of all processes in FILE, for\n"
            "Wireshark. Implies --wire",
            keep<&Settings::pcap>, Form::kPath},
    Setting{"--trace", "HOSTVERBS_TRACE", "FILE",
            "Write a timeline of all processes' requests to FILE,\nfor Perfetto",
            keep<&Settings::trace>, Form::kPath},
    Setting{"--check", "HOSTVERBS_CHECK", nullptr,
            "Explain every failure and misuse on stderr. Errors turn\n"
            "exit status 0 into 66",
            parse_flag<&Settings::check>},
    Setting{"--report", "HOSTVERBS_REPORT", "FILE",
            "Also write the findings to FILE, as JSON Lines. Implies\n"
            "--check",
            keep<&Settings::report>, Form::kPath},
    Setting{"--allow", "HOSTVERBS_ALLOW", "RULE", "Make a rule's findings notes. Implies --check",
            keep<&Settings::allow>, Form::kList},
    Setting{"--deny", "HOSTVERBS_DENY", "RULE", "Make a rule's findings errors. Implies --check",
            keep<&Settings::deny>, Form::kList},
    Setting{"--suppress", "HOSTVERBS_SUPPRESS", "FILE",
            "Drop the findings that match a line RULE:PATTERN of\nFILE. Implies --check",
            keep<&Settings::suppress>, Form::kPath, "put all the lines in one file"},
    Setting{"--chaos", "HOSTVERBS_CHAOS", "SEED",
            "Delay and reorder work as an adapter may, so that\n"
            "programs which work by luck fail. --chaos=SEED repeats\n"
            "a run's choices",
            keep<&Settings::chaos>, Form::kOptional},
    Setting{"--fault", "HOSTVERBS_FAULT", "SPEC",
            "Inject a fault, such as ibv_reg_mr=ENOMEM@3,\n"
            "write=RETRY_EXC_ERR@2s, drop@5%, port-down=1s@2s or\n"
            "power-loss@100",
            keep<&Settings::faults>, Form::kList},
    Setting{"--like", "HOSTVERBS_LIKE", "PROFILE",
            "Have another adapter's limits and GID table: connectx,\n"
            "e810, infiniband, iwarp, soft-roce or FILE.toml",
            keep<&Settings::like>, Form::kProfile},
};

}  // namespace

os::InterfaceAddress require_host_address(const os::Address& address,
                                          const std::vector<os::InterfaceAddress>& assigned) {
  if (const auto found = os::find_address(assigned, address)) return *found;
  std::vector<std::string> known;
  known.reserve(assigned.size());
  for (const auto& entry : assigned) known.push_back(entry.address.text());
  throw BadSetting(os::format("{} is not an address of this host, which has {}", address.text(),
                              fmt::join(known, ", ")));
}

std::string normalized(std::string_view value) {
  std::string text(trimmed(value));
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

void Setting::apply(Settings& settings, std::string_view value) const {
  const std::string text = form == Form::kPath    ? std::string(value)
                           : form == Form::kNames ? std::string(trimmed(value))
                                                  : normalized(value);
  if (!text.empty()) parse(settings, text);
}

std::span<const Setting> all_settings() { return kSettings; }

BadVariable::BadVariable(const Setting& its_setting, const BadSetting& its_cause)
    : BadSetting(os::format("{}: {}", its_setting.variable, its_cause.what())),
      setting(&its_setting),
      cause(its_cause) {}

Settings Settings::from_environment(void (*review)(const Settings&)) {
  Settings settings;
  for (const Setting& setting : kSettings) {
    try {
      const char* value = secure_getenv(setting.variable);
      if (value) setting.apply(settings, value);
      if (value && review) review(settings);
    } catch (const BadSetting& error) {
      throw BadVariable(setting, error);
    }
  }
  return settings;
}

void Settings::require_address(const std::vector<os::InterfaceAddress>& assigned) const try {
  if (address) require_host_address(*address, assigned);
} catch (const BadSetting& error) {
  throw BadSetting(os::format("HOSTVERBS_ADDRESS: {}", error.what()));
}

}  // namespace hv
