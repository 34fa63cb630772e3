// JSON as the command and the collector write it.
#pragma once

#include <nlohmann/json.hpp>

namespace hv::cli {

using Json = nlohmann::ordered_json;

// In ASCII, on one line. JSON must be UTF-8, so bytes of a name or a path that are not get
// replaced.
inline std::string json_text(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace);
}

inline std::string json_line(const Json& value) { return json_text(value) + '\n'; }

}  // namespace hv::cli
