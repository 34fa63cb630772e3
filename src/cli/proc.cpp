#include "proc.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <fstream>

#include "check/words.hpp"

namespace hv::cli {

namespace fs = std::filesystem;

std::string status_field(const fs::path& process, std::string_view name) {
  std::ifstream status(process / "status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(name)) return line.substr(line.rfind('\t') + 1);
  }
  return {};
}

std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  return paths;
}

std::vector<fs::path> process_folders() {
  std::vector<fs::path> folders = entries_of("/proc");
  std::erase_if(folders, [](const fs::path& folder) {
    return !check::number_in<pid_t>(folder.filename().string());
  });
  return folders;
}

bool is_stopped(const fs::path& process) {
  return normalized(status_field(process, "State:")).starts_with('t');
}

std::optional<OwnSegment> OwnSegment::of(const fs::path& process) {
  for (const fs::path& descriptor : entries_of(process / "fd")) {
    const os::Fd file = os::open_memfd(descriptor, os::kSegmentName);
    if (!file) continue;
    try {
      struct stat status {};
      if (fstat(file.get(), &status) != 0) continue;
      OwnSegment segment(os::map_segment(file.get()), status.st_uid);
      const shm::SegmentHeader& header = segment.header();
      // A process also holds its peers' segments.
      if (header.identity.layout == shm::kLayoutVersion && header.alive.held() &&
          std::to_string(header.identity.pid) == status_field(process, "NSpid:")) {
        return segment;
      }
    } catch (const os::Error&) {
      // It has been closed meanwhile, or is not yet a whole segment.
    }
  }
  return std::nullopt;
}

}  // namespace hv::cli
