#include "fabric/sysfs/counters.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <memory>
#include <set>

#include "fabric/mapped_page.hpp"
#include "os/segment.hpp"
#include "shm/segment_header.hpp"

namespace hv::sysfs {
namespace {

// Calls `callback(path)` for each entry with a number for its name, as /proc has for processes and
// descriptors. A folder that cannot be read, as another user's, has none.
template <class Callback>
void for_each_numbered(const std::string& folder, Callback callback) {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(folder.c_str()), closedir);
  while (const dirent* entry = stream ? readdir(stream.get()) : nullptr) {
    if (entry->d_name[0] >= '0' && entry->d_name[0] <= '9') callback(folder + '/' + entry->d_name);
  }
}

std::string link_text(const std::string& link) {
  std::string text(64, '\0');  // Longer than a namespace's name.
  text.resize(std::max<ssize_t>(readlink(link.c_str(), text.data(), text.size()), 0));
  return text;
}

// Calls `callback(header)` once for the segment of each living process of our user in our network
// namespace. A process also holds its peers' segments, so a segment is known by its inode.
template <class Callback>
void for_each_segment(Callback callback) {
  const std::string our_network = link_text("/proc/thread-self/ns/net");
  std::set<ino_t> seen;
  const auto look_at = [&](const std::string& descriptor) {
    const os::Fd file = os::open_memfd(descriptor, os::kSegmentName);
    struct stat status {};
    if (!file || fstat(file.get(), &status) != 0 || status.st_uid != geteuid() ||
        !seen.insert(status.st_ino).second)
      return;
    try {
      const os::Mapping mapping = os::map_segment(file.get());
      auto& header = *os::SegmentView(mapping).at<shm::SegmentHeader>(0);
      if (header.identity.layout == shm::kLayoutVersion && header.alive.held()) callback(header);
    } catch (const os::Error&) {
      // The file is not yet a whole segment.
    }
  };
  for_each_numbered("/proc", [&](const std::string& process) {
    if (link_text(process + "/ns/net") == our_network) for_each_numbered(process + "/fd", look_at);
  });
}

}  // namespace

uint64_t read_counter(const DeviceInfo& device, Counter counter) {
  const auto which = static_cast<size_t>(counter);
  const std::optional<fabric::MappedPage> page = fabric::MappedPage::find();
  uint64_t of_other_runs = 0;
  for_each_segment([&](shm::SegmentHeader& segment) {
    // Acquire: the segment's devices, which are listed before its page is.
    if (page && segment.links.page.load(std::memory_order_acquire) == page->identity())
      return shm::collect_counts(segment, **page);
    for (size_t index = 0; index < kMaxDevices; ++index) {
      if (segment.links.devices[index].load_address() == device.address)
        of_other_runs += shm::count_device(segment, index)[which];
    }
  });
  const fabric::PortRecord* port = page ? (*page)->port_for(device.address) : nullptr;
  return of_other_runs + (port ? port->counters[which].load(std::memory_order_relaxed) : 0);
}

}  // namespace hv::sysfs
