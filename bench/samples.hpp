// The runs that bench/run records. Only those that had the same floor are compared, as a virtual
// machine's CPUs move between near and far caches.
#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <functional>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

// Two floors are the same if they are within this factor. Those of near and far caches differ by
// two or more.
constexpr double kSameFloor = 1.3;

// One run. Times are in nanoseconds.
struct Sample {
  std::string row;
  std::string side;
  double time = 0;
  double line_before = 0;
  double line_after = 0;
  double raw = 0;

  void read(std::istream& fields) {
    fields >> row >> side >> time >> line_before >> line_after >> raw;
  }
  [[nodiscard]] double line() const { return (line_before + line_after) / 2; }
  [[nodiscard]] bool usable() const {
    const auto [low, high] = std::minmax(line_before, line_after);
    return time > 0 && high <= low * kSameFloor;
  }
};

template <typename Record>
std::vector<Record> read_table(const char* path) {
  std::ifstream file(path);
  if (!file) throw std::runtime_error(fmt::format("cannot open {}", path));
  std::vector<Record> records;
  for (std::string line; std::getline(file, line);) {
    if (line.empty() || line.starts_with('#')) continue;
    std::istringstream fields(line);
    records.emplace_back().read(fields);
    if (!fields) throw std::runtime_error(fmt::format("{}: bad line {:?}", path, line));
  }
  return records;
}

inline double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// The median of `field` over the runs of one side, or of all if `side` is empty.
double median_of(std::span<const Sample> samples, std::string_view side, auto field) {
  std::vector<double> values;
  for (const Sample& sample : samples) {
    if (side.empty() || sample.side == side) values.push_back(std::invoke(field, sample));
  }
  return median(values);
}

// Leaves the usable runs, sorted by floor. Returns how many it dropped.
inline size_t sift(std::vector<Sample>& samples) {
  const size_t dropped = std::erase_if(samples, [](const Sample& run) { return !run.usable(); });
  std::ranges::sort(samples, {}, &Sample::line);
  return dropped;
}

// The most runs that have the same floor, of some that are sorted by it.
inline std::span<const Sample> fullest_group(std::span<const Sample> samples) {
  std::span<const Sample> fullest;
  for (auto first = samples.begin(); first != samples.end(); ++first) {
    const auto end =
        std::ranges::upper_bound(samples, first->line() * kSameFloor, {}, &Sample::line);
    if (end - first > std::ssize(fullest)) fullest = {first, end};
  }
  return fullest;
}

}  // namespace bench
