#include "link_words.hpp"

#include <set>

#include "check/words.hpp"

namespace hv::cli {
namespace {

bool means_none(std::string_view value) { return value == "0" || value == "none"; }

os::Duration delay_in(const std::string& value) {
  if (means_none(value)) return {};
  const std::optional<os::Duration> delay = check::time_in(value);
  if (delay && *delay <= fabric::kLongestDelay) return *delay;
  throw BadSetting(os::format(
      "{:?} is not a delay; write a time of up to 60s in us, ms or s, as in delay=200us", value));
}

// "Gbps" and "GB/s" are refused, since tc and people disagree on whether they count bytes.
uint64_t rate_in(const std::string& value) {
  constexpr double kHighest = 1e13;
  if (value == "none") return 0;
  const std::string_view bits(value.data(), value.size() - (value.ends_with("/s") ? 2 : 0));
  for (const auto& [unit, scale] :
       {std::pair("bit", 1.0), {"kbit", 1e3}, {"mbit", 1e6}, {"gbit", 1e9}, {"tbit", 1e12}}) {
    const double rate = check::amount(bits, unit).value_or(0) * scale;
    if (rate >= fabric::kLowestRate && rate <= kHighest) return static_cast<uint64_t>(rate + 0.25);
  }
  throw BadSetting(
      os::format("{:?} is not a rate; write from 1kbit to 10Tbit in kbit, Mbit, Gbit or Tbit, as "
                 "in rate=25Gbit, or rate=none",
                 value));
}

double drop_in(const std::string& value) {
  const std::optional<double> percent = means_none(value) ? 0 : check::amount(value, "%");
  if (percent && *percent >= 0 && *percent <= 100) return *percent / 100;
  throw BadSetting(
      os::format("{:?} is not a share of packets; write from 0% to 100%, as in drop=1%", value));
}

// Returns the word's name.
std::string add_word(LinkWords& all, const std::string& word) {
  std::string name = normalized(word);
  const std::optional<std::string> value = check::cut(name, '=');
  check::choose(name, "a setting of a link",
                {"down", "up", "cut", "delay", "rate", "drop", "clear"});
  const auto needed = [&](const char* example) -> const std::string& {
    if (value && !value->empty()) return *value;
    throw BadSetting(os::format("{0} needs a value, as in {0}={1}", name, example));
  };
  if (name == "delay") {
    all.delay = delay_in(needed("200us"));
  } else if (name == "rate") {
    all.rate = rate_in(needed("25Gbit"));
  } else if (name == "drop") {
    all.drop = drop_in(needed("1%"));
  } else if (value) {
    throw BadSetting(os::format("{} takes no value", name));
  } else if (name == "cut") {
    all.cut = true;
  } else if (name == "clear") {
    all.clear = true;
  } else {
    all.down = name == "down";
  }
  return name;
}

}  // namespace

LinkWords LinkWords::parse(std::span<const std::string> words) {
  LinkWords all;
  std::set<std::string> names;
  for (const std::string& word : words) {
    const auto [name, is_new] = names.insert(add_word(all, word));
    if (!is_new) throw BadSetting(os::format("{} is given twice", *name));
  }
  for (const char* name : {"down", "up", "clear"}) {
    if (names.contains(name) && names.size() > 1)
      throw BadSetting(os::format("{} does not go with another setting", name));
  }
  return all;
}

fabric::Impairment LinkWords::applied_to(fabric::Impairment before) const {
  if (clear) return {};
  return {before.cut || cut, delay.value_or(before.delay), rate.value_or(before.rate),
          drop.value_or(before.drop)};
}

}  // namespace hv::cli
