#include "trace_event_file.hpp"

namespace hv::cli {
namespace {

// Viewers know a thread by its id alone, so tracks get numbers above every process id.
constexpr uint32_t kFirstTid = 1 << 22;

}  // namespace

TraceEventFile::TraceEventFile(const std::string& path, uint64_t start, const Json& about)
    : file_(path), start_(start) {
  file_ << R"({"displayTimeUnit":"ns","otherData":)" << json_text(about) << R"(,"traceEvents":[)";
}

void TraceEventFile::name_process(pid_t pid, const std::string& name, const std::string& command) {
  write({{"ph", "M"},
         {"name", "process_name"},
         {"pid", pid},
         {"args", {{"name", name}, {"command", command}}}});
}

Track TraceEventFile::track(pid_t pid, const std::string& name) {
  const auto [entry, added] =
      tracks_.try_emplace({pid, name}, kFirstTid + static_cast<uint32_t>(tracks_.size()));
  if (added) {
    write({{"ph", "M"},
           {"name", "thread_name"},
           {"pid", pid},
           {"tid", entry->second},
           {"args", {{"name", name}}}});
  }
  return {pid, entry->second};
}

void TraceEventFile::add_mark(const Mark& mark, const char* category, const std::string& name,
                              Json args) {
  Json slice = event("X", mark, category, name);
  slice["dur"] = 0.001;
  if (!args.empty()) slice["args"] = std::move(args);
  write(slice);
}

void TraceEventFile::add_span(const Mark& begin, uint64_t end, const char* category,
                              const std::string& name, Json args) {
  Json first = event("b", begin, category, name);
  Json last = event("e", {begin.track, end}, category, name);
  first["id"] = last["id"] = ++ids_;
  first["args"] = std::move(args);
  write(first);
  write(last);
}

void TraceEventFile::add_arrow(const Mark& from, const Mark& to) {
  Json start = event("s", from, "message", "message");
  Json finish = event("f", to, "message", "message");
  start["id"] = finish["id"] = ++ids_;
  finish["bp"] = "e";  // It ends at the slice that encloses its time, and not at the next.
  write(start);
  write(finish);
}

bool TraceEventFile::close() {
  file_ << "\n]}\n";
  file_.close();
  return !file_.fail();
}

Json TraceEventFile::event(const char* phase, const Mark& mark, const char* category,
                           const std::string& name) const {
  // Field by field: an initializer list makes an array of each pair first, which takes much longer.
  Json made;
  made["ph"] = phase;
  made["cat"] = category;
  made["name"] = name;
  made["pid"] = mark.track.pid;
  made["tid"] = mark.track.tid;
  made["ts"] = static_cast<double>(mark.time - start_) / 1000;
  return made;
}

void TraceEventFile::write(const Json& event) {
  file_ << std::exchange(separator_, ",") << '\n' << json_text(event);
}

}  // namespace hv::cli
