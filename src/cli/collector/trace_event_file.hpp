// A file in the Trace Event format, which Perfetto reads. Events are written as they come, one to a
// line, and need not be in the order of time.
#pragma once

#include <fstream>
#include <map>
#include <utility>

#include "json.hpp"

namespace hv::cli {

// Tracks are the format's threads.
struct Track {
  pid_t pid;
  uint32_t tid;
};

// A moment on a track. Its time is os::ticks().
struct Mark {
  Track track;
  uint64_t time;
};

class TraceEventFile {
 public:
  // `start` becomes time 0. `about` describes the whole trace.
  TraceEventFile(const std::string& path, uint64_t start, const Json& about);

  void name_process(pid_t pid, const std::string& name, const std::string& command);
  // Makes the track when it is first named.
  Track track(pid_t pid, const std::string& name);

  // A slice of one nanosecond, which unlike an instant event can be an arrow's end.
  void add_mark(const Mark& mark, const char* category, const std::string& name, Json args);
  // Slices on one track must nest, and requests do not. So this is an asynchronous slice, which
  // viewers stack with the others of its name.
  void add_span(const Mark& begin, uint64_t end, const char* category, const std::string& name,
                Json args);
  // Between two marks that have been added.
  void add_arrow(const Mark& from, const Mark& to);

  // False, with errno set, unless all was written.
  bool close();

 private:
  [[nodiscard]] Json event(const char* phase, const Mark& mark, const char* category,
                           const std::string& name) const;
  void write(const Json& event);

  std::ofstream file_;
  const uint64_t start_;
  const char* separator_ = "";
  uint64_t ids_ = 0;
  std::map<std::pair<pid_t, std::string>, uint32_t> tracks_;
};

}  // namespace hv::cli
