#include "profile_file.hpp"

#include <toml++/toml.h>

#include <cstring>
#include <fstream>

#include "base/settings.hpp"
#include "check/names.hpp"
#include "check/profiles.hpp"
#include "os/format.hpp"

namespace hv::cli {
namespace {

constexpr size_t kLongestProfile = 64 << 10;

std::string contents_of(const std::string& path) {
  std::string text(kLongestProfile + 1, '\0');
  std::ifstream file(path, std::ios::binary);
  if (file.read(text.data(), std::ssize(text))) {
    throw BadSetting(os::format("{:?} is longer than a profile's 64 KiB", path));
  }
  if (!file.eof() || file.bad()) {
    throw BadSetting(os::format("cannot read {:?}: {}", path, std::strerror(errno)));
  }
  text.resize(file.gcount());
  return text;
}

// toml++ makes a table of each part of a dotted key and walks them recursively, with no limit. A
// key is on one line, so this limit and TOML_MAX_NESTED_VALUES together bound the depth.
void refuse_deep_keys(const std::string& path, std::string_view text) {
  constexpr size_t kMostDots = 256;
  size_t line = 1;
  size_t dots = 0;
  char previous = 0;
  for (const char letter : text) {
    const bool in_a_row = std::exchange(previous, letter) == letter;  // As in a comment's ruler.
    if (letter == '\n') {
      ++line;
      dots = 0;
    } else if (letter == '.' && !in_a_row && ++dots > kMostDots) {
      throw BadSetting(os::format("{:?}, line {}: more than {} dots; a profile has no dotted keys",
                                  path, line, kMostDots));
    }
  }
}

std::string word_for(const toml::node& value) {
  if (const auto* text = value.as_string()) return text->get();
  if (const auto* number = value.as_integer()) return std::to_string(number->get());
  if (const auto* truth = value.as_boolean()) return truth->get() ? "true" : "false";
  if (!value.is_array()) {
    throw BadSetting(value.is_table() ? "a profile has no tables, only keys"
                                      : "a profile has no fractions or dates");
  }
  std::vector<std::string> words;
  for (const toml::node& element : *value.as_array()) words.push_back(word_for(element));
  return os::format("{}", fmt::join(words, "+"));
}

}  // namespace

std::string profile_text(const std::string& value) {
  if (!check::names_a_file(value)) return value;
  const auto refuse_at = [&](const toml::source_region& place, const std::string& problem) {
    return BadSetting(os::format("{:?}, line {}: {}", value, place.begin.line, problem));
  };
  const std::string text = contents_of(value);
  refuse_deep_keys(value, text);
  toml::table table;
  try {
    table = toml::parse(text);
  } catch (const toml::parse_error& error) {
    throw refuse_at(error.source(),
                    check::printable(error.description()) + "; a profile is TOML, saved as UTF-8");
  }

  std::vector<std::string> list;
  for (const auto& [key, node] : table) {
    try {
      const std::string word = word_for(node);
      // `like` names the profile that the other keys change, so it goes first in the list.
      const bool base = check::same_name(key.str(), "like");
      if (base) check::parse_profile(normalized(word));
      if (!base) check::review_key(normalized(key.str()), normalized(word));
      list.insert(base ? list.begin() : list.end(),
                  base ? word : os::format("{}={}", key.str(), word));
    } catch (const BadSetting& bad) {
      throw refuse_at(node.source(), bad.what());
    }
  }
  return os::format("{}", fmt::join(list, ","));
}

}  // namespace hv::cli
