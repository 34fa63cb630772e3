// The settings of a process's devices. Each is an option of the command, and an environment
// variable that the library reads.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "os/address.hpp"

namespace hv {

enum class MemoryMode : uint8_t {
  kMap,    // Peers map the memory that is shareable already.
  kCopy,   // Peers map nothing.
  kShare,  // As kMap, and page-aligned allocations are made shareable.
};

// One use of --device.
struct NamedDevice {
  std::string name;
  os::Address address;
};

// The values of all settings. They never change while a device is open.
struct Settings {
  std::optional<os::Address> address;
  std::vector<NamedDevice> devices;  // base/devices.hpp describes the devices that result.
  MemoryMode memory = MemoryMode::kMap;
  bool wire = false;
  bool doorbell = false;
  std::string pcap;
  // check::Options parses the following.
  bool check = false;
  std::string report;
  std::string allow;
  std::string deny;
  std::string suppress;
  std::string trace;
  std::string chaos;
  std::string faults;
  std::string like;

  // Throws BadVariable. `review` is called after each variable is applied, and may throw
  // BadSetting.
  static Settings from_environment(void (*review)(const Settings&) = nullptr);
  // Throws BadSetting unless `address`, if set, is among the host's. Parsing does not check that,
  // since listing them takes some thirty system calls.
  void require_address(const std::vector<os::InterfaceAddress>& assigned) const;
};

// A value that cannot be used. The message is one line, and safe to print on a terminal.
class BadSetting : public std::runtime_error {
  using runtime_error::runtime_error;
};

// The interface that has `address`. Throws BadSetting, which lists the host's addresses.
os::InterfaceAddress require_host_address(
    const os::Address& address,
    const std::vector<os::InterfaceAddress>& assigned = os::assigned_addresses());

// The text without surrounding spaces, and in lower case.
std::string normalized(std::string_view text);

// One row of the table of settings, from which the options, their help and the variables are made.
struct Setting {
  enum class Form {
    kPlain,
    kPath,
    kProfile,   // The command replaces the name of a file with what the file says.
    kList,      // The option may be repeated. The variable has commas between the values.
    kNames,     // As kList, and letter case is kept.
    kOptional,  // Alone, the option sets its variable to "random".
  };

  const char* option;
  const char* variable;
  const char* value_name;  // Null for a flag, which sets its variable to 1.
  const char* help;        // In lines of at most 56 columns.
  void (*parse)(Settings&, const std::string&);
  Form form = Form::kPlain;
  // If set, the option may be given only once, and this says what to do instead.
  const char* instead_of_repeating = nullptr;

  // Ignores surrounding spaces and letter case, except in a path or a name. An empty value leaves
  // the default. Throws BadSetting.
  void apply(Settings& settings, std::string_view value) const;
};

std::span<const Setting> all_settings();

// A BadSetting whose message starts with the name of the variable that has the value.
class BadVariable : public BadSetting {
 public:
  BadVariable(const Setting& its_setting, const BadSetting& its_cause);

  const Setting* setting;
  BadSetting cause;
};

}  // namespace hv
