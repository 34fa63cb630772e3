// bench_report ROWS SAMPLES prints, for each row, our time per operation over UCX's. It compares
// only runs that had the same floor, as a virtual machine's CPUs move between near and far caches.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

// Two floors are the same if they are within this factor. Those of near and far caches differ by
// two or more.
constexpr double kSameFloor = 1.3;
// A verdict needs this many runs of each side.
constexpr size_t kEnoughRuns = 3;
// Below this size a copy costs nothing next to a cache-line transfer.
constexpr size_t kCopyMatters = 1024;

struct Row {
  std::string name;
  std::string link;
  size_t bytes = 0;
  double target = NAN;

  void read(std::istream& fields) {
    std::string unused;
    std::string limit;
    fields >> name >> link >> unused >> unused >> bytes >> unused >> limit;
    if (fields && limit != "-") target = std::stod(limit);
  }
};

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

double median(std::vector<double> values) {
  if (values.empty()) return NAN;
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

std::string cell(double value, int decimals) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, decimals);
}

void print_line(const auto&... cells) {
  fmt::print("{:<14}{:>7}{:>7}{:>8}{:>7}{:>11}{:>8}{:>7}{:>8}{}\n", cells...);
}

void print_group(const Row& row, std::span<const Sample> group) {
  std::vector<double> ours;
  std::vector<double> theirs;
  std::vector<double> lines;
  std::vector<double> raws;
  for (const Sample& sample : group) {
    (sample.side == "ucx" ? theirs : ours).push_back(sample.time);
    lines.push_back(sample.line());
    if (row.link != "local" || row.bytes >= kCopyMatters) raws.push_back(sample.raw);
  }

  const double ratio = median(ours) / median(theirs);
  const char* verdict = ratio <= row.target ? "  met" : "  MISSED";
  if (std::min(ours.size(), theirs.size()) < kEnoughRuns) verdict = "  too few runs";
  if (std::isnan(row.target)) verdict = "";
  print_line(row.name, row.bytes, cell(median(lines), 0), cell(median(raws), 0),
             fmt::format("{}+{}", ours.size(), theirs.size()), cell(median(ours), 0),
             cell(median(theirs), 0), cell(ratio, 2), cell(row.target, 2), verdict);
}

// Groups the samples, which are sorted by floor, and prints a line for each group. The fullest
// group is taken first, so that a stray floor just below it cannot cut it in two.
void print_groups(const Row& row, std::span<const Sample> samples) {
  std::span<const Sample> fullest;
  for (auto first = samples.begin(); first != samples.end(); ++first) {
    const auto end =
        std::ranges::upper_bound(samples, first->line() * kSameFloor, {}, &Sample::line);
    if (end - first > std::ssize(fullest)) fullest = {first, end};
  }
  if (fullest.empty()) return;
  print_groups(row, {samples.data(), fullest.data()});
  print_group(row, fullest);
  print_groups(row, {fullest.data() + fullest.size(), samples.data() + samples.size()});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: bench_report ROWS SAMPLES");
  const auto rows = read_table<Row>(argv[1]);
  auto samples = read_table<Sample>(argv[2]);
  const size_t total = samples.size();
  const size_t dropped = std::erase_if(samples, [](const Sample& run) { return !run.usable(); });
  std::ranges::sort(samples, {}, &Sample::line);

  fmt::print("Nanoseconds per operation: medians of runs that had the same cache-line floor.\n\n");
  print_line("row", "bytes", "line", "raw", "runs", "hostverbs", "UCX", "ratio", "target", "");
  for (const Row& row : rows) {
    std::vector<Sample> own = samples;
    std::erase_if(own, [&](const Sample& sample) { return sample.row != row.name; });
    print_groups(row, own);
  }
  fmt::print("\nLeft out {} of {} runs, whose floor moved or which gave no figure.\n", dropped,
             total);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_report: {}\n", error.what());
  return 1;
}
