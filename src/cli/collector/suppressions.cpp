#include "suppressions.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <sstream>

#include "check/rules.hpp"
#include "check/words.hpp"

namespace hv::cli {
namespace {

constexpr size_t kLargestSuppressionFile = 1 << 20;

std::string_view without_spaces(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// A sanitizer's pattern matches anywhere in a name, unless '^' or '$' anchors it. '*' is its only
// wildcard.
std::string glob_of(std::string_view pattern) {
  const bool at_start = pattern.starts_with('^');
  pattern.remove_prefix(at_start);
  const bool at_end = pattern.ends_with('$');
  pattern.remove_suffix(at_end);
  std::string glob = at_start ? "" : "*";
  for (const char letter : pattern) {
    if (letter == '?' || letter == '[' || letter == '\\') glob += '\\';
    glob += letter;
  }
  return at_end ? glob : glob + '*';
}

std::string suppression_text(const std::string& path) {
  std::ifstream file(path);
  std::string text(kLargestSuppressionFile + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file.is_open() || file.bad())
    throw BadSetting(os::format("--suppress: cannot read {:?}: {}", path, std::strerror(errno)));
  text.resize(file.gcount());
  if (text.size() > kLargestSuppressionFile)
    throw BadSetting(os::format("--suppress: {:?} is larger than 1 MiB", path));
  if (text.find('\0') != std::string::npos)
    throw BadSetting(os::format("--suppress: {:?} is not UTF-8 text", path));
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  // Lines may end in CR alone.
  if (text.find('\n') == std::string::npos) std::ranges::replace(text, '\r', '\n');
  return text.substr(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
}

// A '#' within a word starts no comment, since the names of lambdas have one.
std::string_view without_comment(std::string_view line) {
  return line.substr(0, std::min(line.find(" #"), line.find("\t#")));
}

}  // namespace

Suppressions::Suppressions(const std::string& path) {
  if (path.empty()) return;
  std::istringstream lines(suppression_text(path));
  size_t number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    try {
      add(without_spaces(without_comment(line)));
    } catch (const BadSetting& bad) {
      throw BadSetting(os::format("--suppress: line {} of {:?}: {}", number, path, bad.what()));
    }
  }
}

void Suppressions::add(std::string_view line) {
  if (line.empty() || line.starts_with('#')) return;
  const size_t colon = line.find(':');
  if (colon == std::string_view::npos || colon + 1 == line.size())
    throw BadSetting(os::format("{:?} is not RULE:PATTERN", line));
  const size_t rule = check::choose(normalized(line.substr(0, colon)), "a rule",
                                    check::column(check::kRules, &check::RuleEntry::id));
  entries_.push_back({check::kRules.at(rule).id, glob_of(without_spaces(line.substr(colon + 1)))});
}

bool Suppressions::cover(std::string_view rule, const std::string& name) const {
  return !name.empty() && std::ranges::any_of(entries_, [&](const Entry& entry) {
    return entry.rule == rule && fnmatch(entry.glob.c_str(), name.c_str(), 0) == 0;
  });
}

}  // namespace hv::cli
