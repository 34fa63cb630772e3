// --like: parsing the profiles, which give the devices another adapter's limits and GID table.
#pragma once

#include <string>

#include "base/limits.hpp"
#include "base/profile.hpp"

namespace hv::check {

// Parses a list of profile names and KEY=VALUE pairs, with commas between them. Later items
// override earlier items. The command turns a profile file into such a list. Throws BadSetting.
Profile parse_profile(const std::string& text);

// Throws BadSetting unless `name` is a key of a profile, and `value` is valid for it.
void review_key(const std::string& name, const std::string& value);

// True if the value of --like is a file's name, and not a profile's.
bool names_a_file(std::string_view text);

}  // namespace hv::check
