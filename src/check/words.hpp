// Parsing the values of options: lists, numbers and names from a table.
#pragma once

#include <algorithm>
#include <cerrno>
#include <charconv>
#include <clocale>
#include <cstdlib>
#include <vector>

#include "base/settings.hpp"
#include "check/names.hpp"
#include "os/clock.hpp"
#include "os/format.hpp"

namespace hv::check {

// The nonempty parts of `text` between separators, each normalized.
inline std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (size_t begin = 0, end = 0; begin < text.size(); begin = end + 1) {
    end = std::min(text.find(separator, begin), text.size());
    std::string part = normalized(text.substr(begin, end - begin));
    if (!part.empty()) parts.push_back(std::move(part));
  }
  return parts;
}

// Removes the first `separator` and what follows it from `text`, and returns that tail. Both parts
// are normalized. Gives nothing if `text` has no separator.
inline std::optional<std::string> cut(std::string& text, char separator) {
  const size_t at = text.find(separator);
  if (at == std::string::npos) return std::nullopt;
  std::string tail = normalized(text.substr(at + 1));
  text = normalized(text.substr(0, at));
  return tail;
}

// Gives nothing unless all of `text` is one number.
template <class Number>
std::optional<Number> number_in(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

// Not by std::from_chars, for which every program would load libm: a tenth of its start.
template <>
inline std::optional<double> number_in(std::string_view text) {
  if (text.empty() || text.starts_with('+') ||
      text.find_first_not_of("0123456789.eE-+") != std::string_view::npos)
    return std::nullopt;
  // The program's own locale may have a decimal comma.
  static auto* const kCLocale = newlocale(LC_ALL_MASK, "C", nullptr);
  const std::string digits(text);
  char* end = nullptr;
  errno = 0;
  const double number = strtod_l(digits.c_str(), &end, kCLocale);
  return *end == '\0' && errno != ERANGE ? std::optional(number) : std::nullopt;
}

// The number in a text such as "10ms". Gives nothing if the text does not end with `unit`.
inline std::optional<double> amount(std::string_view text, std::string_view unit) {
  if (!text.ends_with(unit)) return std::nullopt;
  return number_in<double>(normalized(text.substr(0, text.size() - unit.size())));
}

inline std::optional<os::Duration> time_in(std::string_view text) {
  constexpr double kLongest = 1e15;  // Eleven days.
  for (const auto& [unit, scale] : {std::pair("us", 1e3), {"ms", 1e6}, {"s", 1e9}}) {
    const std::optional<double> number = amount(text, unit);
    if (number && *number >= 0 && *number * scale <= kLongest) {
      return os::Duration(static_cast<int64_t>(*number * scale));
    }
  }
  return std::nullopt;
}

// The index of `word` in `valid`. Otherwise throws a BadSetting that lists the valid words.
inline size_t choose(std::string_view word, std::string_view what,
                     std::vector<std::string_view> valid) {
  const auto found = std::ranges::find_if(
      valid, [&](std::string_view name) { return !name.empty() && same_name(name, word); });
  if (found != valid.end()) return found - valid.begin();
  std::erase(valid, "");
  throw BadSetting(
      os::format("{:?} is not {}; the choices are {}", word, what, fmt::join(valid, ", ")));
}

// One string field of each entry of a table, for choose().
template <class Table, class Field>
std::vector<std::string_view> column(const Table& table, Field field) {
  std::vector<std::string_view> names;
  names.reserve(table.size());
  for (const auto& entry : table) names.emplace_back(entry.*field);
  return names;
}

}  // namespace hv::check
