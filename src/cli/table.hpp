// Text in columns.
#pragma once

#include <string>
#include <vector>

#include "os/format.hpp"

namespace hv::cli {

using Row = std::vector<std::string>;

// A line for each row, with no space at its end. The first row has a cell in every column.
inline std::vector<std::string> aligned(const std::vector<Row>& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::vector<std::string> lines;
  for (const Row& row : rows) {
    std::string& line = lines.emplace_back();
    for (size_t i = 0; i < row.size(); ++i) line += os::format("{:{}} ", row[i], widths[i]);
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return lines;
}

}  // namespace hv::cli
