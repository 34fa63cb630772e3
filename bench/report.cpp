// bench_report ROWS HEADLINES SAMPLES prints two tables in Markdown: our time per operation over
// the peer's for each row that was run, and the short one for the README.
#include "rows.hpp"
#include "samples.hpp"

namespace {

using bench::median_of;
using bench::Row;
using bench::Sample;

// Runs of one row that had the same cache-line floor.
using Group = std::span<const Sample>;

// A verdict needs this many runs of each side.
constexpr ptrdiff_t kEnoughRuns = 3;
// Where the peer sits on the floor, a target below its time cannot be met, and this is enough.
constexpr double kOnTheFloor = 1.15;

struct Headline {
  std::string row;
  std::string title;

  void read(std::istream& fields) {
    fields >> row;
    title = bench::rest_of_line(fields);
  }
};

ptrdiff_t runs(Group group, const std::string& side) {
  return std::ranges::count(group, side, &Sample::side);
}

double time_of(Group group, const std::string& side) {
  return median_of(group, side, &Sample::time);
}

// For UCX, the quicker of Debian's and conda-forge's.
std::string peer_side(const Row& row, Group group) {
  if (!row.peer_is_ucx()) return row.peer;
  return runs(group, "ucx") == 0 || time_of(group, "conda") < time_of(group, "ucx") ? "conda"
                                                                                    : "ucx";
}

// The runs of the side that has fewest. Both builds of UCX count if both were measured: a group
// that lacks the quicker one would set us against the slower.
ptrdiff_t fewest_runs(const Row& row, Group group, Group all) {
  const ptrdiff_t ours = runs(group, row.setting);
  if (!row.peer_is_ucx()) return std::min(ours, runs(group, row.peer));
  const ptrdiff_t conda = runs(all, "conda") > 0 ? runs(group, "conda") : ours;
  return std::min({ours, runs(group, "ucx"), conda});
}

double floor_of(const Row& row, Group group) {
  if (row.floor == "raw") return median_of(group, "", &Sample::raw);
  if (row.floor == "-") return NAN;
  return median_of(group, "", &Sample::line) * (row.floor == "trip" ? 2 : 1);
}

// The fullest group is taken first, so that a stray floor just below it cannot cut it in two.
void split(Group samples, std::vector<Group>& groups) {
  const Group fullest = bench::fullest_group(samples);
  if (fullest.empty()) return;
  split({samples.data(), fullest.data()}, groups);
  groups.push_back(fullest);
  split({fullest.data() + fullest.size(), samples.data() + samples.size()}, groups);
}

// The groups that have enough runs by `fewest`, or else the one that comes closest.
std::vector<Group> groups_to_show(Group samples, auto fewest) {
  std::vector<Group> groups;
  split(samples, groups);
  const auto rank = [&](Group group) { return std::pair(fewest(group), group.size()); };
  const Group best = *std::ranges::max_element(groups, {}, rank);
  std::erase_if(groups, [&](Group group) { return fewest(group) < kEnoughRuns; });
  return groups.empty() ? std::vector{best} : groups;
}

std::vector<Sample> samples_of(const std::string& row, std::vector<Sample> samples) {
  std::erase_if(samples, [&](const Sample& sample) { return sample.row != row; });
  return samples;
}

std::string cell(double value, int decimals = 0) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}", value, decimals);
}

void print_line(const Row& row, Group group, ptrdiff_t fewest) {
  const std::string side = peer_side(row, group);
  const double ours = time_of(group, row.setting);
  const double ratio = ours / time_of(group, side);
  const double floor = floor_of(row, group);
  const char* verdict = "**missed**";
  if (ours <= kOnTheFloor * floor) verdict = "met, on the floor";
  if (ratio <= row.target) verdict = "met";
  if (fewest < kEnoughRuns) verdict = "too few runs";
  if (std::isnan(row.target)) verdict = "-";
  fmt::print("| `{}` | {} | {} | {}{} | {} | {} | {} | {} | {} | {} | {} | {} |\n", row.name,
             row.work(), row.memory(), row.peer_name(), side == "conda" ? ", conda-forge" : "",
             fewest, cell(median_of(group, "", &Sample::line)), cell(floor), cell(ours),
             cell(time_of(group, side)), cell(ratio, 2), cell(row.target, 2), verdict);
}

void print_table(std::span<const Row> rows, const std::vector<Sample>& samples) {
  fmt::print(
      "| Row | Work | Memory and options | Peer | Runs | Cache line | Floor | Ours | Peer's "
      "| Ratio | At most | Verdict |\n|---|---|---|---|--:|--:|--:|--:|--:|--:|--:|---|\n");
  for (const Row& row : rows) {
    const std::vector<Sample> own = samples_of(row.name, samples);
    if (runs(own, row.setting) == 0) continue;
    const auto fewest = [&](Group group) { return fewest_runs(row, group, own); };
    for (const Group group : groups_to_show(own, fewest)) print_line(row, group, fewest(group));
  }
}

std::string with_unit(const Row& row, double time) {
  if (std::isnan(time)) return "-";
  if (row.program.ends_with("_bw")) return cell(static_cast<double>(row.bytes) / time, 1) + " GB/s";
  return time < 1000 ? cell(time) + " ns" : cell(time / 1000, 1) + " µs";
}

// Both settings come from one group, so that they can be compared. Empty unless both were run.
std::string headline(const Headline& line, std::span<const Row> rows, Group own) {
  if (runs(own, "map") == 0 || runs(own, "share") == 0) return "";
  const auto row_with = [&](const char* setting) -> const Row& {
    for (const Row& row : rows) {
      if (row.name == line.row && row.setting == setting) return row;
    }
    throw std::runtime_error(fmt::format("the row {} has no {} line", line.row, setting));
  };
  const Row& map = row_with("map");
  const Row& share = row_with("share");
  const std::vector<Group> groups = groups_to_show(own, [&](Group group) {
    return std::min(fewest_runs(map, group, own), fewest_runs(share, group, own));
  });
  const Group group = *std::ranges::max_element(groups, {}, &Group::size);
  const auto peer = [&](const Row& row) {
    return fmt::format("{}: {}", row.peer_is_ucx() ? "UCX" : row.peer_name(),
                       with_unit(row, time_of(group, peer_side(row, group))));
  };
  return fmt::format("| {} | {} | {} | {} |\n", line.title, with_unit(map, time_of(group, "map")),
                     with_unit(share, time_of(group, "share")),
                     map.peer == share.peer ? peer(map) : peer(map) + "; " + peer(share));
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: bench_report ROWS HEADLINES SAMPLES");
  const auto rows = bench::read_table<Row>(argv[1]);
  auto samples = bench::read_table<Sample>(argv[3]);
  const size_t total = samples.size();
  const size_t dropped = bench::sift(samples);

  fmt::print(
      "Nanoseconds per operation: medians of runs that had the same cache-line floor. Left out "
      "are\n"
      "{} of {} runs, whose floor moved or which gave no figure.\n\n",
      dropped, total);
  print_table(rows, samples);

  std::string lines;
  for (const Headline& line : bench::read_table<Headline>(argv[2])) {
    lines += headline(line, rows, samples_of(line.row, samples));
  }
  if (!lines.empty()) {
    fmt::print("\n| Work | Default | `--memory=share` | For comparison |\n|---|--:|--:|---|\n{}",
               lines);
  }
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_report: {}\n", error.what());
  return 1;
}
