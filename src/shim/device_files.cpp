#include "shim/device_files.hpp"

#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <algorithm>

#include "check/options.hpp"
#include "fabric/sysfs/tree.hpp"
#include "os/atomic.hpp"
#include "os/fd.hpp"
#include "os/format.hpp"
#include "os/random.hpp"
#include "os/thread.hpp"

namespace hv::shim {
namespace {

using NodeKind = sysfs::Node::Kind;

// The name of an open node is kNodeMark, for a folder a random number, and then the node's path
// with kSlashInName for each slash.
constexpr std::string_view kNodeMark = "hostverbs-sysfs";
constexpr char kSlashInName = '|';

// What /proc shows for a descriptor. Our names are shorter, so a path that is cut off is not ours.
using ProcName = std::array<char, NAME_MAX + 64>;

// These only ever become true, so that the child of a vfork cannot mislead its parent.
os::Relaxed<bool> has_looked_at_cwd;
os::Relaxed<bool> has_device_files;
os::Relaxed<bool> has_parent_folder;

// True for the kernel folders whose listings have entries of ours.
bool is_parent_folder(std::string_view path) {
  if (path.ends_with('/')) path.remove_suffix(1);
  // hwloc names the PCI bus relative to a descriptor of the root.
  return path == "/sys/class" || path == "/sys/devices" || path == "/dev" ||
         path.ends_with("sys/bus/pci/devices");
}

// The absolute path of a descriptor or of the working folder, in `buffer`. For one of our nodes,
// which sets `ours`, that is the node's path in the tree. Empty if /proc does not tell.
std::string_view place_of(int fd, ProcName& buffer, bool& ours) {
  constexpr std::string_view kDeleted = " (deleted)";
  std::array<char, 48> link{};
  fd == AT_FDCWD ? fmt::format_to(link.data(), "/proc/thread-self/cwd")
                 : fmt::format_to(link.data(), "/proc/thread-self/fd/{}", fd);
  const int error = errno;
  const long size = syscall(SYS_readlinkat, AT_FDCWD, link.data(), buffer.data(), buffer.size());
  errno = error;
  std::string_view name(buffer.data(), std::max(size, 0L));
  const size_t begin = name.find(kSlashInName, name.find(kNodeMark));
  ours = begin != std::string_view::npos && name.ends_with(kDeleted);
  if (!ours) return name;
  name.remove_suffix(kDeleted.size());
  std::ranges::replace(buffer, kSlashInName, '/');
  return name.substr(begin);
}

bool is_in_sys_or_dev(std::string_view path) {
  path.remove_prefix(std::min(path.find_first_not_of("./"), path.size()));
  return path.starts_with("sys/") || path.starts_with("dev/") || path == "sys" || path == "dev";
}

std::optional<sysfs::Resolved> resolve_in_tree(std::string_view base, std::string_view path,
                                               bool follow) noexcept {
  const os::NoCancel no_cancel;
  const int error = errno;
  std::optional<sysfs::Resolved> found;
  try {
    const Settings settings = Settings::from_environment();
    found = sysfs::resolve(sysfs::make_tree(settings, check::Options(settings).profile),
                           std::string(base).append(path.empty() ? "" : "/").append(path), follow);
  } catch (const std::exception&) {
    // A device that cannot be opened has no files. The attempt to open it says why.
  }
  errno = error;
  return found;
}

std::string name_for(const sysfs::Resolved& found, std::string_view number = {}) {
  std::string name = os::format("{}{}{}", kNodeMark, number, found.path);
  std::ranges::replace(name, '/', kSlashInName);
  return name;
}

int open_folder(const sysfs::Resolved& found, int flags) {
  const std::string name = name_for(found, os::format("-{:x}", os::random_bits()));
  // A container whose files are read-only still has a /dev/shm, and a chroot may have only /tmp.
  for (const char* parent : {"/dev/shm/", "/tmp/"}) {
    const std::string path = parent + name;
    if (mkdir(path.c_str(), S_IRWXU | S_IRGRP | S_IXGRP | S_IROTH | S_IXOTH) != 0) continue;
    const auto fd = static_cast<int>(
        syscall(SYS_openat, AT_FDCWD, path.c_str(), O_DIRECTORY | (flags & (O_CLOEXEC | O_PATH))));
    const int error = errno;
    rmdir(path.c_str());
    errno = error;
    return fd;
  }
  return -1;
}

int open_attribute(const sysfs::Resolved& found, int flags) {
  const std::optional<std::string> line = found.node->text ? found.node->text() : "";
  // Linux opens the attributes of an unused GID, and fails each read with EINVAL. So does an epoll.
  if (!line) return epoll_create1(flags & O_CLOEXEC ? EPOLL_CLOEXEC : 0);
  const std::string text = found.node->binary ? *line : *line + '\n';
  const int fd = memfd_create(name_for(found).c_str(),
                              MFD_ALLOW_SEALING | (flags & O_CLOEXEC ? MFD_CLOEXEC : 0));
  if (fd < 0 || (pwrite(fd, text.data(), text.size(), 0) >= 0 &&
                 fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) == 0))
    return fd;
  close(fd);
  return -1;
}

// Later, the program may be in a sandbox that kills it for a system call of ours.
[[gnu::constructor]] void look_at_cwd() { may_have_device_files(); }

}  // namespace

bool may_have_device_files() noexcept {
  // A program may have been started in one of our folders. Later, only open_device_file() leads in.
  if (!has_looked_at_cwd) {
    ProcName buffer{};
    bool ours = false;
    place_of(AT_FDCWD, buffer, ours);
    if (ours) has_device_files = true;
    has_looked_at_cwd = true;
  }
  return has_device_files;
}

bool may_have_parent_folder() noexcept { return has_parent_folder; }

std::optional<sysfs::Resolved> find_device_file(int folder, const char* path,
                                                bool follow) noexcept {
  asm("" : "+r"(path));  // libc declares its paths not null, so the test would be optimized away.
  if (!path || *path == '\0') return std::nullopt;
  if (is_parent_folder(path)) has_parent_folder = true;
  const bool enters = sysfs::may_enter_tree(path);
  if (!enters && (*path == '/' || !may_have_device_files())) return std::nullopt;
  ProcName buffer{};
  std::string_view base;
  bool starts_inside = false;
  if (*path != '/') {
    base = place_of(folder, buffer, starts_inside);
    if (base.empty()) return std::nullopt;
  }
  if (!starts_inside && !(enters && is_in_sys_or_dev(base.size() > 1 ? base : path)))
    return std::nullopt;
  std::optional<sysfs::Resolved> found = resolve_in_tree(base, path, follow);
  if (found && !found->differs) found.reset();
  return found;
}

std::optional<sysfs::Resolved> find_open_device_file(int fd) noexcept {
  ProcName buffer{};
  bool ours = false;
  const std::string_view place = place_of(fd, buffer, ours);
  if (!ours && !is_parent_folder(place)) return std::nullopt;
  std::optional<sysfs::Resolved> found = resolve_in_tree(place, "", false);
  return found && found->node ? found : std::nullopt;
}

int open_device_file(const sysfs::Resolved& found, int flags) noexcept try {
  const os::NoCancel no_cancel;
  const NodeKind kind = found.node->kind;
  const bool writes = !(flags & O_PATH) && ((flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC));
  if ((flags & O_CREAT) && (flags & O_EXCL)) return errno = EEXIST, -1;
  if (kind != NodeKind::kFolder && (flags & O_DIRECTORY)) return errno = ENOTDIR, -1;
  if (kind == NodeKind::kLink && !(flags & O_PATH)) return errno = ELOOP, -1;
  // Whoever opens the character device means to talk to a kernel driver, and there is none.
  if (kind == NodeKind::kCharDevice && !(flags & O_PATH)) return errno = ENXIO, -1;
  if (writes) return errno = kind == NodeKind::kFolder ? EISDIR : EACCES, -1;
  has_device_files = true;
  return kind == NodeKind::kFolder ? open_folder(found, flags) : open_attribute(found, flags);
} catch (const std::exception&) {
  return errno = ENOMEM, -1;
}

int check_access(const sysfs::Resolved& found, int mode) noexcept {
  // The bits for other users have the values of R_OK, W_OK and X_OK.
  return (mode & ~mode_of(found.node->kind) & S_IRWXO) == 0 ? 0 : (errno = EACCES, -1);
}

ino_t inode_of(std::string_view path) { return std::hash<std::string_view>{}(path) >> 1; }

mode_t mode_of(NodeKind kind) {
  switch (kind) {
    case NodeKind::kFile:
      return S_IFREG | 0444;
    case NodeKind::kLink:
      return S_IFLNK | 0777;
    case NodeKind::kCharDevice:
      return S_IFCHR | 0666;
    default:
      return S_IFDIR | 0755;
  }
}

struct stat status_of(const sysfs::Resolved& found) noexcept {
  constexpr off_t kAttributeSize = 4096;  // What sysfs says of every attribute.
  struct stat status {};
  status.st_dev = makedev(0, 0xfffff);  // The last number for a file system that has no device.
  status.st_ino = inode_of(found.path);
  status.st_mode = mode_of(found.node->kind);
  status.st_nlink = 1;  // For a folder, this tells find(1) not to count its subfolders by it.
  status.st_rdev = found.node->device_number;
  status.st_size = found.node->kind == NodeKind::kFile ? kAttributeSize : 0;
  status.st_blksize = kAttributeSize;
  // cp takes a file with no blocks for a sparse one, and would pad its copy with zeros to that
  // size.
  status.st_blocks = status.st_size / S_BLKSIZE;
  return status;
}

}  // namespace hv::shim
