// The device's settings. Each is an option of the command and a variable of the environment.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "os/address.hpp"

namespace hv::os {

struct Settings {
  std::optional<InterfaceAddress> address;
  bool move_pages = true;
  bool wire = false;
  bool doorbell = false;
  std::string pcap;

  // Throws BadSetting with a message that names the variable.
  static Settings from_environment();
};

// Its message is one line, and fit for a terminal.
class BadSetting : public std::runtime_error {
  using runtime_error::runtime_error;
};

struct Setting {
  const char* option;
  const char* variable;
  const char* value_name;  // Null for a flag, which sets its variable to 1.
  const char* help;
  void (*parse)(Settings&, const std::string&);
  bool is_path = false;

  // Ignores surrounding spaces and letter case, except in a path. An empty value leaves the
  // default. Throws BadSetting.
  void apply(Settings& settings, std::string_view value) const;
};

std::span<const Setting> all_settings();

}  // namespace hv::os
