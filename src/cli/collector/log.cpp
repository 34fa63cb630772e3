#include "log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstring>

#include "check/names.hpp"
#include "check/words.hpp"
#include "failure.hpp"
#include "frames.hpp"
#include "json.hpp"

namespace hv::cli {
namespace {

using check::printable;

// Past this many, a finding is shown only if it is the first of its rule and level.
constexpr size_t kMaxShown = 1000;
// These limit only what stderr shows, and not the report.
constexpr size_t kFramesShown = 5;
constexpr size_t kLongestName = 100;
constexpr size_t kLongestCommand = 200;

std::string cut_to(size_t longest, const std::string& text) {
  return text.size() > longest ? text.substr(0, longest) + "..." : text;
}

std::string text_of(const Frame& frame) {
  const std::string place = frame.file.empty()
                                ? os::format("{}+{:#x}", base_name(frame.module), frame.offset)
                                : os::format("{}:{}", base_name(frame.file), frame.line);
  if (frame.function.empty()) return printable(place);
  return printable(cut_to(kLongestName, short_name(frame.function)) + " " + place);
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const std::vector<Frame>& frames) {
  Json stack = Json::array();
  for (const Frame& frame : frames) {
    stack.push_back({{"function", or_null(frame.function)},
                     {"file", or_null(frame.file)},
                     {"line", frame.file.empty() ? Json() : Json(frame.line)},
                     {"module", frame.module},
                     {"offset", frame.offset}});
  }
  return stack;
}

}  // namespace

Log::Log(const std::string& report, Suppressions suppressions)
    : suppressions_(std::move(suppressions)) {
  if (report.empty()) return;
  report_ = os::Fd(open(report.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (report_) return;
  std::cerr << os::format("hostverbs: cannot write {:?}: {}\n", report, std::strerror(errno));
  report_is_whole_ = false;
}

Log::Added Log::add(check::Finding finding) {
  if (is_suppressed(finding)) {
    return {suppressed_, false};
  }
  const bool is_routine = !finding.routine.empty();
  Total& total = is_routine ? routine_ : totals_[{finding.level, finding.rule}];
  if ((shown_.size() >= kMaxShown && total.places > 0) || !shown_.insert(finding.identity).second)
    return {total, false};
  ++total.places;
  for (const check::Detail& detail : finding.details) {
    if (finding.test.empty()) finding.test = google_test_of(own_frames(symbols_, detail.stack));
  }
  if (report_) write_report(finding);
  if (is_routine) {
    held_notes_.push_back(std::move(finding));
  } else {
    show(finding);
  }
  return {total, !is_routine};
}

bool Log::is_suppressed(const check::Finding& finding) {
  if (suppressions_.empty()) return false;
  for (const check::Detail& detail : finding.details) {
    for (const Frame& frame : symbols_.frames_of(detail.stack)) {
      const std::string place =
          frame.file.empty() ? "" : os::format("{}:{}", frame.file, frame.line);
      for (const std::string& name :
           {frame.function, short_name(frame.function), frame.file, base_name(frame.file), place,
            base_name(place), frame.module, base_name(frame.module)}) {
        if (suppressions_.cover(finding.rule, name)) return true;
      }
    }
  }
  return false;
}

void Log::show_routine_notes() {
  for (const check::Finding& note : std::exchange(held_notes_, {})) {
    show(note);
    ++totals_[{note.level, note.rule}].places;
  }
}

void Log::show(const check::Finding& finding) {
  std::string text = os::format("hostverbs: {}[{}]: {}\n", printable(finding.level),
                                printable(finding.rule), printable(finding.message));
  const auto add_line = [&](std::string_view label, const std::string& line) {
    text += os::format("  {:8} {}\n", printable(label), line);
  };
  for (const check::Detail& detail : finding.details) {
    if (!detail.text.empty()) add_line(detail.label, printable(detail.text));
    const std::vector<Frame> frames = own_frames(symbols_, detail.stack);
    const std::string lead = printable(detail.action) + " at";
    for (size_t i = 0; i < std::min(frames.size(), kFramesShown); ++i) {
      add_line("",
               os::format("{:>{}} {}", i == 0 ? lead : "from", lead.size(), text_of(frames[i])));
    }
  }
  if (!finding.test.empty()) add_line("test", printable(finding.test));
  if (!finding.command.empty())
    add_line("command", printable(cut_to(kLongestCommand, finding.command)));
  std::cerr << text;
}

void Log::write_report(const check::Finding& finding) {
  Json details = Json::array();
  for (const check::Detail& detail : finding.details) {
    details.push_back({{"label", detail.label},
                       {"text", detail.text},
                       {"action", detail.action},
                       {"stack", json_of(own_frames(symbols_, detail.stack))}});
  }
  const std::string line =
      json_line({{"rule", finding.rule},
                 {"level", finding.level},
                 {"message", finding.message},
                 {"reason", or_null(finding.reason)},
                 {"pid", check::number_in<pid_t>(finding.pid).value_or(0)},
                 {"process", finding.process},
                 {"host", or_null(finding.host)},
                 {"command", or_null(finding.command)},
                 {"test", or_null(finding.test)},
                 {"routine", !finding.routine.empty()},
                 {"stack", details.empty() ? Json::array() : details[0]["stack"]},
                 {"details", details}});
  // One write, so that the lines of several collectors do not mix.
  errno = ENOSPC;
  if (write(report_.get(), line.data(), line.size()) == std::ssize(line)) return;
  std::cerr << os::format("hostverbs: cannot write the report: {}\n", std::strerror(errno));
  report_ = {};
  report_is_whole_ = false;
}

uint64_t Log::count(std::string_view level) const {
  uint64_t places = 0;
  for (const auto& [kind, total] : totals_) places += kind.first == level ? total.places : 0;
  return places;
}

void Log::show_summary(const std::vector<std::string>& remarks) const {
  std::string text = os::format("hostverbs: {}, {}\n", check::counted(count("error"), "error"),
                                check::counted(count("note"), "note"));
  for (const auto& [kind, total] : totals_) {
    text += os::format("  {}[{}]: {} at {}\n", printable(kind.first), printable(kind.second),
                       check::counted(std::max(total.times, total.places), "time"),
                       check::counted(total.places, "place"));
  }
  if (shown_.size() >= kMaxShown) {
    text += os::format("  findings after the first {} are only counted\n", kMaxShown);
  }
  if (suppressed_.times > 0)
    text += os::format("  suppressed: {}\n", check::counted(suppressed_.times, "time"));
  if (!held_notes_.empty()) {
    text += os::format("  not shown: {}, such as probes for features, which --report lists\n",
                       check::counted(held_notes_.size(), "routine note"));
  }
  for (const std::string& remark : remarks) text += os::format("  {}\n", remark);
  std::cerr << text;
}

}  // namespace hv::cli
