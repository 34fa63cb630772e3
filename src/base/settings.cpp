#include "base/settings.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdlib>

namespace hv {
namespace {

void parse_address(Settings& settings, const std::string& value) {
  const auto address = os::Address::parse(value);
  if (!address) throw BadSetting(fmt::format("{:?} is not an IPv4 or IPv6 address", value));
  const auto addresses = os::host_addresses();
  settings.address = os::find_address(addresses, *address);
  if (settings.address) return;

  std::vector<std::string> known;
  known.reserve(addresses.size());
  for (const auto& entry : addresses) known.push_back(entry.address.text());
  throw BadSetting(fmt::format("{} is not an address of this host, which has {}", value,
                               fmt::join(known, ", ")));
}

void parse_memory(Settings& settings, const std::string& value) {
  if (value != "map" && value != "copy" && value != "share") {
    throw BadSetting(fmt::format("{:?} is not map, copy or share", value));
  }
  settings.memory = value == "map"    ? MemoryMode::kMap
                    : value == "copy" ? MemoryMode::kCopy
                                      : MemoryMode::kShare;
}

template <bool Settings::*kFlag>
void parse_flag(Settings& settings, const std::string& value) {
  settings.*kFlag = value == "1" || value == "yes" || value == "true" || value == "on";
  if (!(settings.*kFlag) && value != "0" && value != "no" && value != "false" && value != "off") {
    throw BadSetting(fmt::format("{:?} is neither 1 nor 0", value));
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
            parse_address},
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
    Setting{"--chaos", "HOSTVERBS_CHAOS", "SEED",
            "Be as awkward as hardware may be. --chaos=SEED repeats a\n"
            "run's choices",
            keep<&Settings::chaos>, Form::kOptional},
    Setting{"--fault", "HOSTVERBS_FAULT", "SPEC",
            "Inject a fault, such as ibv_reg_mr=ENOMEM@3,\n"
            "write=RETRY_EXC_ERR@2s, drop@5%, port-down=1s@2s or\n"
            "power-loss@100",
            keep<&Settings::faults>, Form::kList},
    Setting{"--like", "HOSTVERBS_LIKE", "PROFILE",
            "Have another adapter's limits: connectx, e810,\n"
            "infiniband or FILE.toml",
            keep<&Settings::like>, Form::kProfile},
};

}  // namespace

std::string normalized(std::string_view value) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = value.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  std::string text(value.substr(first, value.find_last_not_of(kSpaces) - first + 1));
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

void Setting::apply(Settings& settings, std::string_view value) const {
  if (const std::string text = form == Form::kPath ? std::string(value) : normalized(value);
      !text.empty())
    parse(settings, text);
}

std::span<const Setting> all_settings() { return kSettings; }

Settings Settings::from_environment(void (*review)(const Settings&)) {
  Settings settings;
  for (const Setting& setting : kSettings) {
    try {
      const char* value = secure_getenv(setting.variable);
      if (value) setting.apply(settings, value);
      if (value && review) review(settings);
    } catch (const BadSetting& error) {
      throw BadSetting(fmt::format("{}: {}", setting.variable, error.what()));
    }
  }
  return settings;
}

}  // namespace hv
