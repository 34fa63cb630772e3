#include "log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "check/names.hpp"
#include "check/words.hpp"
#include "failure.hpp"
#include "json.hpp"

namespace hv::cli {
namespace {

using check::printable;

// Past this many, a finding is shown only if it is the first of its rule and level.
constexpr size_t kMaxShown = 1000;
// The report has no such limits.
constexpr size_t kFramesShown = 5;
constexpr size_t kLongestName = 100;

std::string last_part(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string text_of(const Frame& frame) {
  const std::string place = frame.file.empty()
                                ? fmt::format("{}+{:#x}", last_part(frame.module), frame.offset)
                                : fmt::format("{}:{}", last_part(frame.file), frame.line);
  const bool cut = frame.function.size() > kLongestName;
  const std::string name = frame.function.substr(0, kLongestName) + (cut ? "... " : " ");
  return printable(frame.function.empty() ? place : name + place);
}

Json json_of(const std::vector<Frame>& frames) {
  Json stack = Json::array();
  for (const Frame& frame : frames) {
    stack.push_back({{"function", frame.function.empty() ? Json() : Json(frame.function)},
                     {"file", frame.file.empty() ? Json() : Json(frame.file)},
                     {"line", frame.file.empty() ? Json() : Json(frame.line)},
                     {"module", frame.module},
                     {"offset", frame.offset}});
  }
  return stack;
}

}  // namespace

Log::Log(const std::string& report) {
  if (report.empty()) return;
  report_ = os::Fd(open(report.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (report_) return;
  std::cerr << fmt::format("hostverbs: cannot write {:?}: {}\n", report, std::strerror(errno));
  report_is_whole_ = false;
}

Log::Total& Log::add(const check::Finding& finding) {
  Total& total = totals_[{finding.level, finding.rule}];
  if ((shown_.size() < kMaxShown || total.places == 0) && shown_.insert(finding.identity).second) {
    ++total.places;
    if (report_) write_report(finding);
    show(finding);
  }
  return total;
}

void Log::show(const check::Finding& finding) {
  std::string text = fmt::format("hostverbs: {}[{}]: {}\n", printable(finding.level),
                                 printable(finding.rule), printable(finding.message));
  const auto add_line = [&](std::string_view label, const std::string& line) {
    text += fmt::format("  {:8} {}\n", printable(label), line);
  };
  for (const check::Detail& detail : finding.details) {
    if (!detail.text.empty()) add_line(detail.label, printable(detail.text));
    const std::vector<Frame> frames = symbols_.frames_of(detail.stack);
    const std::string lead = printable(detail.action) + " at";
    for (size_t i = 0; i < std::min(frames.size(), kFramesShown); ++i) {
      add_line("",
               fmt::format("{:>{}} {}", i == 0 ? lead : "from", lead.size(), text_of(frames[i])));
    }
  }
  std::cerr << text;
}

void Log::write_report(const check::Finding& finding) {
  Json details = Json::array();
  for (const check::Detail& detail : finding.details) {
    details.push_back({{"label", detail.label},
                       {"text", detail.text},
                       {"action", detail.action},
                       {"stack", json_of(symbols_.frames_of(detail.stack))}});
  }
  const std::string line =
      json_line({{"rule", finding.rule},
                 {"level", finding.level},
                 {"message", finding.message},
                 {"reason", finding.reason.empty() ? Json() : Json(finding.reason)},
                 {"pid", check::number_in<pid_t>(finding.pid).value_or(0)},
                 {"process", finding.process},
                 {"host", finding.host.empty() ? Json() : Json(finding.host)},
                 {"stack", details.empty() ? Json::array() : details[0]["stack"]},
                 {"details", details}});
  // One write, so that the lines of several collectors do not mix.
  errno = ENOSPC;
  if (write(report_.get(), line.data(), line.size()) == std::ssize(line)) return;
  std::cerr << fmt::format("hostverbs: cannot write the report: {}\n", std::strerror(errno));
  report_ = {};
  report_is_whole_ = false;
}

uint64_t Log::count(std::string_view level) const {
  uint64_t places = 0;
  for (const auto& [kind, total] : totals_) places += kind.first == level ? total.places : 0;
  return places;
}

void Log::show_summary() const {
  std::string text = fmt::format("hostverbs: {}, {}\n", check::counted(count("error"), "error"),
                                 check::counted(count("note"), "note"));
  for (const auto& [kind, total] : totals_) {
    text += fmt::format("  {}[{}]: {} at {}\n", printable(kind.first), printable(kind.second),
                        check::counted(std::max(total.times, total.places), "time"),
                        check::counted(total.places, "place"));
  }
  if (shown_.size() >= kMaxShown) {
    text += fmt::format("  findings after the first {} are only counted\n", kMaxShown);
  }
  std::cerr << text;
}

}  // namespace hv::cli
