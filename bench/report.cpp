// bench_report ROWS SAMPLES prints, for each row, our time per operation over UCX's.
#include "samples.hpp"

namespace {

using bench::median_of;
using bench::Sample;

// A verdict needs this many runs of each side.
constexpr ptrdiff_t kEnoughRuns = 3;
// Below this size a copy costs nothing next to a cache-line transfer.
constexpr size_t kCopyMatters = 1024;
// Where UCX sits on the floor, a target below its time cannot be met, and this is enough.
constexpr double kOnTheFloor = 1.15;

struct Row {
  std::string name;
  std::string link;
  std::string perftest;
  size_t bytes = 0;
  double target = NAN;

  void read(std::istream& fields) {
    std::string unused;
    std::string limit;
    fields >> name >> link >> perftest >> unused >> bytes >> unused >> limit;
    if (fields && limit != "-") target = std::stod(limit);
  }
};

std::string cell(double value, int decimals) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, decimals);
}

void print_line(const auto&... cells) {
  fmt::print("{:<12}{:>6}{:>6}{:>7}{:>7}{:>10}{:>8}{:>8}{:>10}{:>7}{:>7}{}\n", cells...);
}

void print_group(const Row& row, std::span<const Sample> group) {
  const auto runs = [&](const char* side) {
    return std::ranges::count(group, side, &Sample::side);
  };
  const auto time = [&](const char* side) { return median_of(group, side, &Sample::time); };
  const double line = median_of(group, "", &Sample::line);
  const bool copies = row.link != "local" || row.bytes >= kCopyMatters;
  const double raw = copies ? median_of(group, "", &Sample::raw) : NAN;
  // A stream of small messages has no floor that we measure.
  const double floor =
      row.link == "local" && !copies && row.perftest.ends_with("_lat") ? line : raw;

  const double ratio = time("hostverbs") / time("ucx");
  const char* verdict = "  MISSED";
  if (time("hostverbs") <= kOnTheFloor * floor) verdict = "  met, on the floor";
  if (ratio <= row.target) verdict = "  met";
  if (std::min(runs("hostverbs"), runs("ucx")) < kEnoughRuns) verdict = "  too few runs";
  if (std::isnan(row.target)) verdict = "";
  print_line(row.name, row.bytes, cell(line, 0), cell(raw, 0),
             fmt::format("{}+{}", runs("hostverbs"), runs("ucx")), cell(time("hostverbs"), 0),
             cell(time("ucx"), 0), cell(time("conda"), 0), cell(time("libfabric"), 0),
             cell(ratio, 2), cell(row.target, 2), verdict);
}

// Prints a line for each group of the same floor. The fullest group is taken first, so that a stray
// floor just below it cannot cut it in two.
void print_groups(const Row& row, std::span<const Sample> samples) {
  const std::span<const Sample> fullest = bench::fullest_group(samples);
  if (fullest.empty()) return;
  print_groups(row, {samples.data(), fullest.data()});
  print_group(row, fullest);
  print_groups(row, {fullest.data() + fullest.size(), samples.data() + samples.size()});
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: bench_report ROWS SAMPLES");
  const auto rows = bench::read_table<Row>(argv[1]);
  auto samples = bench::read_table<Sample>(argv[2]);
  const size_t total = samples.size();
  const size_t dropped = bench::sift(samples);

  fmt::print("Nanoseconds per operation: medians of runs that had the same cache-line floor.\n\n");
  print_line("row", "bytes", "line", "raw", "runs", "hostverbs", "UCX", "conda", "libfabric",
             "ratio", "target", "");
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
