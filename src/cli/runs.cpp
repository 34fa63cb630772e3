#include "runs.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <map>
#include <thread>

#include "proc.hpp"

namespace hv::cli {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// For a process that is frozen, or whose control mutex a debugger keeps. It catches up later.
constexpr os::Duration kLongestWait = 5s;

fs::path network_of(const fs::path& process) {
  std::error_code gone;
  return fs::read_symlink(process / "ns/net", gone);
}

void wake(const fs::path& process, const shm::LinkStatus& status) {
  const fs::path link = process / "fd" / std::to_string(status.pipe_fd);
  // The program may have given the number to a file of its own, which must not even be opened.
  const os::Fd path(open(link.c_str(), O_PATH | O_CLOEXEC));
  struct stat file {};
  if (fstat(path.get(), &file) != 0 || !S_ISFIFO(file.st_mode) || file.st_ino != status.pipe_inode)
    return;
  // As a reader too, so that the process's end raises no SIGPIPE. A full pipe has woken it already.
  const std::string same = "/proc/self/fd/" + std::to_string(path.get());
  const os::Fd pipe(open(same.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC));
  [[maybe_unused]] const ssize_t written = write(pipe.get(), "", 1);
}

void await_version(const fs::path& process, const shm::SegmentHeader& header, uint32_t version,
                   os::Instant end) {
  const auto is_behind = [&] {
    return static_cast<int32_t>(header.links.followed.load(std::memory_order_acquire) - version) <
           0;
  };
  while (is_behind() && header.alive.held() && !is_stopped(process) && os::Clock::now() < end) {
    std::this_thread::sleep_for(200us);
  }
}

// True for the O_PATH descriptor that a run leaves its programs. The link in /proc has the
// descriptor's access mode as its permissions.
bool is_passed_on(const fs::path& descriptor) {
  struct stat link {};
  return lstat(descriptor.c_str(), &link) == 0 && (link.st_mode & S_IRUSR) == 0;
}

// Nothing unless the process has a device of the run open.
std::optional<OwnSegment> segment_in(const Run& run, const fs::path& process) {
  std::optional<OwnSegment> segment = OwnSegment::of(process);
  // Relaxed: only the number is used.
  if (segment &&
      segment->header().links.page.load(std::memory_order_relaxed) != run.page.identity())
    segment.reset();
  return segment;
}

void note_interfaces(Run& run, const OwnSegment& segment) {
  for (const shm::LinkStatus::DeviceEntry& device : segment.header().links.devices) {
    if (device.interface_down) run.interfaces_down.insert(device.load_address());
  }
}

}  // namespace

// A process that this search misses has opened its device after the change, and so has read that.
void announce_changes(const std::set<const Run*>& runs) {
  std::map<uint64_t, uint32_t> versions;
  for (const Run* run : runs) versions[run->page.identity()] = run->page->version();
  const auto version_for = [&](const OwnSegment& segment) {
    // Another user's segment could name root's page, and a pipe that only root can write to.
    if (segment.user() != geteuid()) return versions.end();
    return versions.find(segment.header().links.page.load(std::memory_order_seq_cst));
  };
  std::vector<fs::path> woken;
  for (const fs::path& process : process_folders()) {
    const std::optional<OwnSegment> segment = OwnSegment::of(process);
    if (!segment || version_for(*segment) == versions.end()) continue;
    segment->header().advance_epoch();  // This closes the fast paths from it, and to it.
    wake(process, segment->header().links);
    woken.push_back(process);
  }
  const os::Instant end = os::Clock::now() + kLongestWait;
  for (const fs::path& process : woken) {
    const std::optional<OwnSegment> segment = OwnSegment::of(process);
    const auto wanted = segment ? version_for(*segment) : versions.end();
    if (wanted != versions.end()) await_version(process, segment->header(), wanted->second, end);
  }
}

std::vector<Run> find_runs() {
  const fs::path our_network = network_of("/proc/self");
  std::map<ino_t, Run> found;
  const auto add = [&](fabric::MappedPage page) -> Run& {
    const ino_t identity = page.identity();
    return found.try_emplace(identity, Run{std::move(page)}).first->second;
  };
  if (auto ours = fabric::MappedPage::find()) add(std::move(*ours)).is_near = true;
  for (const fs::path& process : process_folders()) {
    for (const fs::path& descriptor : entries_of(process / "fd")) {
      auto page = fabric::MappedPage::open(descriptor);
      if (!page) continue;
      Run& run = add(std::move(*page));
      const std::optional<OwnSegment> segment = segment_in(run, process);
      if (segment) note_interfaces(run, *segment);
      // This command, like any other `hostverbs link`, holds the pages of runs that it is not in.
      if (segment || is_passed_on(descriptor)) run.is_near |= network_of(process) == our_network;
    }
  }
  std::vector<Run> runs;
  runs.reserve(found.size());
  for (auto& [identity, run] : found) runs.push_back(std::move(run));
  return runs;
}

}  // namespace hv::cli
