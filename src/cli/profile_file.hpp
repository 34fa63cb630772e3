// --like FILE.toml.
#pragma once

#include <string>

namespace hv::cli {

// What check::parse_profile() takes: the value itself, or the list that the file it names amounts
// to. Throws BadSetting.
std::string profile_text(const std::string& value);

}  // namespace hv::cli
