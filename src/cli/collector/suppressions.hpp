// The file of --suppress. As for the sanitizers, each line is RULE:PATTERN, and '#' starts a
// comment line.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hv::cli {

class Suppressions {
 public:
  Suppressions() = default;
  // An empty path suppresses nothing. Throws BadSetting, which names the line.
  explicit Suppressions(const std::string& path);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  // `name` is a function, a source file or a library in the stacks of a finding of `rule`.
  [[nodiscard]] bool cover(std::string_view rule, const std::string& name) const;

 private:
  struct Entry {
    std::string_view rule;
    std::string glob;  // For fnmatch.
  };

  void add(std::string_view line);

  std::vector<Entry> entries_;
};

}  // namespace hv::cli
