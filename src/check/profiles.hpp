// --like: other adapters' limits.
#pragma once

#include <string>

#include "base/limits.hpp"
#include "base/profile.hpp"

namespace hv::check {

// `text` is a list of a profile's name and of KEY=VALUE pairs, with commas between them. The
// command turns a file into such a list. Throws BadSetting.
Profile parse_profile(const std::string& text);

// Throws BadSetting unless a profile may have this pair.
void review_key(const std::string& name, const std::string& value);

// True for what can only be meant as a file's name.
bool names_a_file(std::string_view text);

}  // namespace hv::check
