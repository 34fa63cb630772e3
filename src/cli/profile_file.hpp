// Reads the TOML file of `--like FILE.toml`, so that the preloaded library needs no TOML parser.
#pragma once

#include <string>

namespace hv::cli {

// Turns a value of --like into the text that check::parse_profile() takes. A file's name becomes
// the file's KEY=VALUE list, and any other value is returned unchanged. Throws BadSetting.
std::string profile_text(const std::string& value);

}  // namespace hv::cli
