// What a process uses of the machine, and the limits on that.
#pragma once

#include <sys/resource.h>
#include <sys/stat.h>

#include "promises/proc.hpp"
#include "support/failure.hpp"

namespace hv::test {

// The bytes in a line of a file in /proc/PID, such as "RssAnon:" in "status".
inline uint64_t bytes_shown(pid_t pid, const std::string& file, const std::string& field) {
  const std::string text = read_file("/proc/" + std::to_string(pid) + "/" + file);
  return std::stoull(text.substr(text.find("\n" + field) + 1 + field.size())) * 1024;
}

// What a process's own segment and its private pages hold, whether or not anybody maps them.
class MemoryGauge {
 public:
  // Before it has met a peer.
  explicit MemoryGauge(pid_t pid) : pid_(pid) {
    for (const Descriptor& descriptor : descriptors_of(pid)) {
      if (is_memfd(descriptor.target) && segment_.empty()) segment_ = descriptor.path;
    }
  }

  // Pages may be moving either way, and must not count twice for that.
  [[nodiscard]] uint64_t bytes() const {
    const uint64_t before = in_segment();
    const uint64_t anonymous = bytes_shown(pid_, "smaps_rollup", "Anonymous:");
    return anonymous + std::min(before, in_segment());
  }

  [[nodiscard]] uint64_t in_segment() const {
    struct stat file {};
    require_zero(stat(segment_.c_str(), &file), "stat of the segment");
    return file.st_blocks * 512;
  }

 private:
  pid_t pid_;
  std::string segment_;
};

// Lowers a soft limit of this process, and of those that it forks meanwhile.
class Limit {
 public:
  Limit(int resource, rlim_t most) : resource_(resource) {
    require_zero(getrlimit(resource, &before_), "getrlimit");
    const rlimit lower{std::min(most, before_.rlim_cur), before_.rlim_max};
    require_zero(setrlimit(resource, &lower), "setrlimit");
  }
  Limit(const Limit&) = delete;
  Limit& operator=(const Limit&) = delete;
  ~Limit() { setrlimit(resource_, &before_); }

 private:
  int resource_;
  rlimit before_{};
};

}  // namespace hv::test
