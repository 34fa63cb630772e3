#pragma once

#include <nlohmann/json.hpp>

namespace hv::cli {

using Json = nlohmann::ordered_json;

// One line of ASCII. A name or a path need not be UTF-8, and JSON must be.
inline std::string json_line(const Json& value) {
  return value.dump(-1, ' ', true, Json::error_handler_t::replace) + '\n';
}

}  // namespace hv::cli
