// Finding processes and their segments in /proc. It needs no help from them.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "os/segment.hpp"
#include "shm/segment_header.hpp"

namespace hv::cli {

// The entries that can be read: a process may end, or be another user's.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder);
// Every /proc/PID.
std::vector<std::filesystem::path> process_folders();
// The last value in a line of /proc/PID/status. For NSpid that is the id in the innermost
// namespace.
std::string status_field(const std::filesystem::path& process, std::string_view name);
// By a signal or a debugger.
bool is_stopped(const std::filesystem::path& process);

// A mapping of the segment of a process that has a device open.
class OwnSegment {
 public:
  static std::optional<OwnSegment> of(const std::filesystem::path& process);

  [[nodiscard]] os::SegmentView view() const { return os::SegmentView(mapping_); }
  [[nodiscard]] shm::SegmentHeader& header() const { return *view().at<shm::SegmentHeader>(0); }
  // The user who made the segment, and can write anything into it.
  [[nodiscard]] uid_t user() const { return user_; }

 private:
  OwnSegment(os::Mapping mapping, uid_t user) : mapping_(std::move(mapping)), user_(user) {}

  os::Mapping mapping_;
  uid_t user_;
};

}  // namespace hv::cli
