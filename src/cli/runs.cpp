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

// Nothing if the process has closed the device, or now has another page.
std::optional<OwnSegment> segment_in(const Run& run, const fs::path& process) {
  std::optional<OwnSegment> segment = OwnSegment::of(process);
  if (segment &&
      segment->header().links.page.load(std::memory_order_seq_cst) != run.page.identity())
    segment.reset();
  return segment;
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

void note_interfaces(Run& run, const fs::path& process) {
  const std::optional<OwnSegment> segment = segment_in(run, process);
  if (!segment) return;
  for (const shm::LinkStatus::DeviceEntry& device : segment->header().links.devices) {
    if (device.interface_down) run.interfaces_down.insert(device.load_address());
  }
}

}  // namespace

// The change is published before the search, so a process that the search misses reads it by
// itself.
void Run::announce() const {
  page->publish();
  for (const fs::path& process : process_folders()) {
    if (const std::optional<OwnSegment> segment = segment_in(*this, process)) {
      segment->header().advance_epoch();  // This closes the fast paths from it, and to it.
      wake(process, segment->header().links);
    }
  }
}

void Run::await_processes() const {
  const uint32_t version = page->version();
  const os::Instant end = os::Clock::now() + kLongestWait;
  for (const fs::path& process : process_folders()) {
    const std::optional<OwnSegment> segment = segment_in(*this, process);
    const auto is_behind = [&](const shm::SegmentHeader& header) {
      const uint32_t followed = header.links.followed.load(std::memory_order_acquire);
      return static_cast<int32_t>(followed - version) < 0 && header.alive.held();
    };
    while (segment && is_behind(segment->header()) && !is_stopped(process) &&
           os::Clock::now() < end) {
      std::this_thread::sleep_for(200us);
    }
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
    std::set<ino_t> held;
    for (const fs::path& descriptor : entries_of(process / "fd")) {
      auto page = fabric::MappedPage::open(descriptor);
      if (!page || !held.insert(page->identity()).second) continue;
      Run& run = add(std::move(*page));
      run.is_near |= network_of(process) == our_network;
      note_interfaces(run, process);
    }
  }
  std::vector<Run> runs;
  runs.reserve(found.size());
  for (auto& [identity, run] : found) runs.push_back(std::move(run));
  return runs;
}

}  // namespace hv::cli
