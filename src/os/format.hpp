// fmt::format, compiled once. The libraries take {fmt} as headers, where each translation unit that
// calls fmt::format compiles all of it again, and keeps a copy.
#pragma once

#include <fmt/format.h>

#include <string>

namespace hv::os {

std::string vformat(fmt::string_view text, fmt::format_args arguments);

template <class... Arguments>
std::string format(fmt::format_string<Arguments...> text, Arguments&&... arguments) {
  return os::vformat(text, fmt::make_format_args(arguments...));
}

}  // namespace hv::os
