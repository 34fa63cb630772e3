#include "fabric/mapped_page.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cctype>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <memory>

#include "base/devices.hpp"
#include "os/error.hpp"
#include "os/format.hpp"
#include "os/thread.hpp"

namespace hv::fabric {
namespace {

// Away from the numbers that shell scripts choose, such as 200 for flock(1), and below the usual
// limit and bash's own 255.
constexpr int kPassedDescriptor = 237;

// Where a page is held.
struct Holding {
  int fd = -1;
  ino_t inode = 0;
};

// The page that this process made for want of a run's. Relaxed: open_held() verifies both.
os::Relaxed<int> own_fd{-1};
os::Relaxed<ino_t> own_inode;

std::optional<Holding> holding_in_variable() {
  const char* text = secure_getenv(kPageVariable);
  int fd = -1;
  uintmax_t inode = 0;
  if (!text || std::sscanf(text, "%d:%ju", &fd, &inode) != 2) return std::nullopt;
  return Holding{fd, static_cast<ino_t>(inode)};
}

std::optional<MappedPage> open_held(std::string_view process, Holding holding) {
  auto page = MappedPage::open(os::format("/proc/{}/fd/{}", process, holding.fd));
  if (page && page->identity() != holding.inode) page.reset();
  return page;
}

// Every process of the run that has kept the descriptor has it under the same number.
std::optional<MappedPage> open_held_by_any(Holding holding) {
  if (auto page = open_held("self", holding)) return page;
  if (auto page = open_held(std::to_string(getppid()), holding)) return page;
  const std::unique_ptr<DIR, int (*)(DIR*)> processes(opendir("/proc"), closedir);
  while (const dirent* entry = processes ? readdir(processes.get()) : nullptr) {
    if (!std::isdigit(static_cast<unsigned char>(entry->d_name[0]))) continue;
    if (auto page = open_held(entry->d_name, holding)) return page;
  }
  return std::nullopt;
}

}  // namespace

MappedPage::Lock::Lock(const MappedPage& page) : fd_(page.fd()) {
  while (flock(fd_, LOCK_EX) != 0) {
    if (errno != EINTR) throw os::Error(errno, "flock");
  }
}

MappedPage::Lock::~Lock() { flock(fd_, LOCK_UN); }

MappedPage MappedPage::create() {
  // Growing a file past the limit would raise SIGXFSZ.
  rlimit limit{};
  os::checked(getrlimit(RLIMIT_FSIZE, &limit), "getrlimit");
  if (sizeof(Page) > limit.rlim_cur)
    throw os::Error(EFBIG, "the file size limit (ulimit -f)", sizeof(Page), limit.rlim_cur);

  os::Fd file = os::Fd::uninherited(
      os::checked(memfd_create(kPageName, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  os::checked(fchmod(file.get(), S_IRUSR | S_IWUSR), "fchmod");
  os::checked(ftruncate(file.get(), sizeof(Page)), "ftruncate");
  os::checked(fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL), "F_ADD_SEALS");
  std::optional<MappedPage> page = adopt(std::move(file));
  if (!page) throw os::Error(ENOMEM, "mmap");
  return std::move(*page);
}

std::optional<MappedPage> MappedPage::find() {
  const os::NoCancel no_cancel;
  if (own_fd >= 0) {
    if (auto page = open_held("self", {own_fd, own_inode})) return page;
  }
  const std::optional<Holding> holding = holding_in_variable();
  return holding ? open_held_by_any(*holding) : std::nullopt;
}

MappedPage MappedPage::find_or_create() {
  if (std::optional<MappedPage> found = find()) return std::move(*found);
  MappedPage made = create();
  own_inode = made.identity();
  own_fd = made.fd();
  return made;
}

std::optional<MappedPage> MappedPage::open(const std::string& link) {
  os::Fd file = os::open_memfd(link, kPageName, os::Fd::uninherited);
  return file ? adopt(std::move(file)) : std::nullopt;
}

std::optional<MappedPage> MappedPage::adopt(os::Fd file) {
  struct stat status {};
  if (fstat(file.get(), &status) != 0 || status.st_uid != geteuid() ||
      status.st_size != sizeof(Page))
    return std::nullopt;
  // A file that could shrink would turn a later access into SIGBUS.
  if (const int seals = fcntl(file.get(), F_GET_SEALS); seals < 0 || !(seals & F_SEAL_SHRINK))
    return std::nullopt;
  os::Mapping mapping = os::Mapping::shared(file.get(), 0, sizeof(Page));
  if (!mapping) return std::nullopt;
  return MappedPage(std::move(file), std::move(mapping), status.st_ino);
}

bool MappedPage::is_in(const os::Fd& file) const {
  struct stat status {};
  return fstat(file.get(), &status) == 0 && status.st_ino == inode_;
}

PortRecord& MappedPage::add_port(std::string_view name, const os::Address& address) const {
  if (PortRecord* known = (*this)->find_port(address)) return *known;
  const Lock lock(*this);
  if (PortRecord* added = (*this)->add_port(name, address)) return *added;
  throw os::Error(ENOMEM, "devices of one run", Page::kMaxPorts + 1, Page::kMaxPorts);
}

std::vector<PortRecord*> MappedPage::add_ports(const Settings& settings) const {
  if (settings.devices.empty()) {
    return {&add_port(kDefaultDeviceName, settings.address.value_or(os::Address()))};
  }
  std::vector<PortRecord*> records;
  records.reserve(settings.devices.size());
  for (const NamedDevice& device : settings.devices)
    records.push_back(&add_port(device.name, device.address));
  return records;
}

void MappedPage::pass_on() const {
  const std::optional<Holding> inherited = holding_in_variable();
  if (inherited && inherited->inode == inode_ && open_held("self", *inherited)) return;
  leave_run();  // The programs leave the enclosing run.
  const os::Fd path(::open(os::format("/proc/self/fd/{}", fd()).c_str(), O_PATH | O_CLOEXEC));
  int passed = fcntl(path.get(), F_DUPFD, kPassedDescriptor);
  if (passed < 0) passed = fcntl(path.get(), F_DUPFD, STDERR_FILENO + 1);
  if (passed < 0) return;
  os::checked(setenv(kPageVariable, os::format("{}:{}", passed, inode_).c_str(), 1), "setenv");
}

void start_run(const Settings& settings) try {
  const MappedPage page = MappedPage::find_or_create();
  page.add_ports(settings);
  page.pass_on();
} catch (const os::Error&) {
  // A program that never opens a device must run all the same.
}

void leave_run() {
  const std::optional<Holding> inherited = holding_in_variable();
  if (inherited && open_held("self", *inherited)) close(inherited->fd);
}

}  // namespace hv::fabric
