// bench_plot SAMPLES CAPTION prints an SVG of latency and bandwidth against message size. The rows
// of SAMPLES are named ROW/BYTES. It draws the runs that had the commonest cache-line floor.
#include <array>
#include <map>

#include "samples.hpp"

namespace {

using bench::Sample;

constexpr int kWidth = 370;  // Of a panel's axes.
constexpr int kHeight = 240;
constexpr int kLeft = 70;
constexpr int kTop = 44;
constexpr int kBelow = 30;
constexpr int kLegend = 56;
constexpr int kLargestOrder = 23;

struct Panel {
  const char* row;
  const char* title;
  bool bandwidth;
};
constexpr std::array<Panel, 4> kPanels{{{"write_lat", "RDMA write: latency, µs", false},
                                        {"send_lat", "Send: latency, µs", false},
                                        {"write_bw", "RDMA write: bandwidth, GB/s", true},
                                        {"send_bw", "Send: bandwidth, GB/s", true}}};

struct Series {
  const char* side;  // Empty for the floor, which every run records.
  const char* label;
  const char* style;
};
constexpr std::array<Series, 6> kSeries{
    {{"", "floor", R"(stroke="#777" stroke-dasharray="5 4")"},
     {"libfabric", "libfabric shm", R"(stroke="#009e73")"},
     {"conda", "UCX, conda-forge", R"(stroke="#cc79a7")"},
     {"ucx", "UCX", R"(stroke="#e69f00")"},
     {"share", "--memory=share", R"(stroke="#56b4e9" stroke-width="2.5")"},
     {"map", "hostverbs, default", R"(stroke="#0060b0" stroke-width="2.5")"}}};

// The binary logarithm of a size, and the decimal one of its value.
using Curve = std::vector<std::pair<double, double>>;

Curve curve_of(const Panel& panel, const Series& series, std::span<const Sample> samples) {
  const std::string prefix = std::string(panel.row) + "/";
  std::map<double, std::vector<Sample>> by_size;
  for (const Sample& run : samples) {
    if (run.row.starts_with(prefix))
      by_size[std::stod(run.row.substr(prefix.size()))].push_back(run);
  }
  const auto time_of = [&](const Sample& run) {
    return *series.side ? run.time : run.raw + (panel.bandwidth ? 0 : run.line());
  };
  Curve curve;
  for (const auto& [bytes, runs] : by_size) {
    const double time = bench::median_of(runs, series.side, time_of);
    if (!(time > 0)) continue;
    curve.emplace_back(std::log2(bytes), std::log10(panel.bandwidth ? bytes / time : time / 1000));
  }
  return curve;
}

void text(double x, double y, const char* anchor, std::string_view words) {
  std::string escaped;
  for (const char c : words) escaped += c == '&' ? "&amp;" : c == '<' ? "&lt;" : std::string(1, c);
  fmt::print("<text x=\"{:.0f}\" y=\"{:.0f}\" text-anchor=\"{}\">{}</text>\n", x, y, anchor,
             escaped);
}

void path(std::string_view steps, const char* style = R"(stroke="#ddd" stroke-width="1")") {
  fmt::print("<path d=\"{}\" fill=\"none\" {}/>\n", steps, style);
}

void draw(const Panel& panel, std::span<const Sample> samples, int left, int top) {
  std::vector<Curve> curves;
  double low = INFINITY;
  double high = -INFINITY;
  for (const Series& series : kSeries) {
    for (const auto& [order, value] : curves.emplace_back(curve_of(panel, series, samples))) {
      low = std::min(low, std::floor(value));
      high = std::max(high, std::floor(value) + 1);
    }
  }
  if (low > high) throw std::runtime_error(fmt::format("no usable run of {}", panel.row));
  const auto x = [&](double order) { return left + (order - 1) / (kLargestOrder - 1) * kWidth; };
  const auto y = [&](double value) { return top + (high - value) / (high - low) * kHeight; };

  text(left, top - 12, "start", panel.title);
  for (auto decade = static_cast<int>(low); decade <= high; ++decade) {
    path(fmt::format("M{} {:.0f}h{}", left, y(decade), kWidth));
    text(left - 6, y(decade) + 4, "end", fmt::format("{:g}", std::pow(10, decade)));
  }
  for (const int order : {1, 6, 10, 13, 16, 20, kLargestOrder}) {
    path(fmt::format("M{:.0f} {}v{}", x(order), top, kHeight));
    text(x(order), top + kHeight + 16, "middle",
         fmt::format("{} {}", 1 << order % 10, std::array{"B", "KiB", "MiB"}[order / 10]));
  }
  for (size_t i = 0; i < curves.size(); ++i) {
    std::string steps;
    for (const auto& [order, value] : curves[i]) {
      steps += fmt::format("{}{:.1f} {:.1f}", steps.empty() ? 'M' : 'L', x(order), y(value));
    }
    if (!steps.empty()) path(steps, kSeries[i].style);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw std::invalid_argument("usage: bench_plot SAMPLES CAPTION");
  auto all = bench::read_table<Sample>(argv[1]);
  bench::sift(all);
  const std::span<const Sample> samples = bench::fullest_group(all);

  constexpr int kAcross = kLeft + kWidth;
  constexpr int kDown = kTop + kHeight + kBelow;
  fmt::print(
      "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{}\" height=\"{}\" font-size=\"12\" "
      "font-family=\"sans-serif\" stroke-width=\"1.5\">\n"
      "<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
      2 * kAcross + 30, 2 * kDown + kLegend);
  for (int i = 0; i < std::ssize(kPanels); ++i) {
    draw(kPanels[i], samples, i % 2 * kAcross + kLeft, i / 2 * kDown + kTop);
  }
  int left = kLeft;
  for (auto series = kSeries.rbegin(); series != kSeries.rend(); ++series) {
    if (*series->side && std::ranges::count(samples, series->side, &Sample::side) == 0) continue;
    path(fmt::format("M{} {}h24", left, 2 * kDown + 12), series->style);
    text(left + 30, 2 * kDown + 16, "start", series->label);
    left += 145;
  }
  text(kLeft, 2 * kDown + 40, "start",
       fmt::format("{}; a cache line takes {:.0f} ns", argv[2],
                   bench::median_of(samples, "", &Sample::line)));
  fmt::print("</svg>\n");
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "bench_plot: {}\n", error.what());
  return 1;
}
