#include "mr/backing.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <climits>
#include <string>

#include "os/atomic.hpp"
#include "os/format.hpp"
#include "os/own_descriptors.hpp"

namespace hv::mr {
namespace {

std::string link_target(const std::string& link) {
  std::array<char, PATH_MAX> target;
  const ssize_t size = readlink(link.c_str(), target.data(), target.size());
  return {target.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

// /proc/self shows nothing once the main thread has exited, and /proc/thread-self has no map_files.
std::string own_proc_folder() {
  const std::string task = link_target("/proc/thread-self");
  return "/proc/" + task.substr(task.rfind('/') + 1);
}

// The link in /proc that names a mapping's file. A process may read its own links, but following
// one needs CAP_CHECKPOINT_RESTORE.
std::string map_file_link(const std::string& proc, const os::Vma& vma) {
  return os::format("{}/map_files/{:x}-{:x}", proc, vma.range.begin, vma.range.end);
}

bool names_system_v(const std::string& name) {
  return name.starts_with("/SYSV") && name.ends_with(" (deleted)");
}

unsigned long file_system_of(int fd) {
  struct statfs system {};
  return fstatfs(fd, &system) == 0 ? system.f_type : 0;
}

// Opens `path` if it leads to the file that `vma` maps under `name`.
os::Fd open_if_mapped(const std::string& path, const os::Vma& vma, const std::string& name) {
  os::Fd fd = os::Fd::uninherited(open(path.c_str(), O_PATH | O_CLOEXEC));
  struct stat file {};
  if (!fd || fstat(fd.get(), &file) != 0 || file.st_ino != vma.inode || !is_plain_file(fd.get())) {
    return {};
  }
  const unsigned long system = file_system_of(fd.get());
  // A read-only mapping may be of an overlay's lower file, which a copy has since replaced.
  if (system == OVERLAYFS_SUPER_MAGIC && !(vma.protection & PROT_WRITE)) return {};
  // On overlayfs and Btrfs, stat() gives the device of a layer or a subvolume, so the name must
  // agree instead.
  const bool same = file.st_dev == vma.device ||
                    ((system == OVERLAYFS_SUPER_MAGIC || system == BTRFS_SUPER_MAGIC) &&
                     link_target(os::format("/proc/thread-self/fd/{}", fd.get())) == name);
  return same ? std::move(fd) : os::Fd();
}

// Finds a file that has no path among the program's descriptors. Names are compared first, as
// opening could hang on a dead mount.
os::Fd open_by_descriptor(const std::string& proc, const os::Vma& vma, const std::string& name) {
  const os::Fd folder =
      os::Fd::uninherited(open((proc + "/fd").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  alignas(dirent64) std::array<char, 4096> entries;
  for (ssize_t size = 0; (size = getdents64(folder.get(), entries.data(), entries.size())) > 0;) {
    for (ssize_t at = 0; at < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(entries.data() + at);
      at += entry->d_reclen;
      const std::string link = proc + "/fd/" + entry->d_name;
      if (link_target(link) != name) continue;
      if (os::Fd fd = open_if_mapped(link, vma, name)) return fd;
    }
  }
  return {};
}

// The kernel's name for the file of shared anonymous memory, of which there is no descriptor.
constexpr std::string_view kAnonymousName = "/dev/zero (deleted)";

template <unsigned kFlags>
dev_t device_of_memfds() {
  static constinit os::Relaxed<dev_t> known;
  if (known != 0) return known;
  const os::Fd sample = os::Fd::uninherited(memfd_create("hostverbs", MFD_CLOEXEC | kFlags));
  struct stat file {};
  if (fstat(sample.get(), &file) == 0) known = file.st_dev;
  return known;
}

}  // namespace

bool is_system_v(const os::Vma& vma) {
  return names_system_v(link_target(map_file_link(own_proc_folder(), vma)));
}

Backing find_backing(const os::Vma& vma) {
  const std::string proc = own_proc_folder();
  const std::string link = map_file_link(proc, vma);
  const std::string name = link_target(link);
  if (names_system_v(name)) return {.system_v = true, .least_size = UINT64_MAX};
  if (!name.starts_with('/')) return {};

  Backing found{.file = open_if_mapped(name, vma, name)};
  if (!found.file) found.file = open_if_mapped(link, vma, name);
  if (!found.file && name != kAnonymousName) found.file = open_by_descriptor(proc, vma, name);
  if (name == kAnonymousName) found.least_size = UINT64_MAX;
  struct stat file {};
  if (!found.file || fstat(found.file.get(), &file) != 0) return found;
  found.device = file.st_dev;
  if (name.starts_with("/memfd:")) {
    // An O_PATH descriptor does not show seals.
    const std::string ours = os::format("{}/fd/{}", proc, found.file.get());
    os::with_own_descriptors(
        [&] { found.least_size = least_size_of(open(ours.c_str(), O_RDONLY | O_NONBLOCK)); });
  }
  return found;
}

bool is_plain_file(int fd) {
  constexpr unsigned long kZfsMagic = 0x2fc12fc1;
  constexpr unsigned long kBcachefsMagic = 0xca451a4e;
  constexpr std::array<unsigned long, 10> kPlain{
      TMPFS_MAGIC,       HUGETLBFS_MAGIC,  RAMFS_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC,
      BTRFS_SUPER_MAGIC, F2FS_SUPER_MAGIC, kZfsMagic,   kBcachefsMagic,   OVERLAYFS_SUPER_MAGIC};
  struct stat file {};
  return fstat(fd, &file) == 0 && S_ISREG(file.st_mode) &&
         std::ranges::count(kPlain, file_system_of(fd)) != 0;
}

uint64_t least_size_of(int fd) {
  // The seal is read first: from then on the size can only grow.
  const int seals = fcntl(fd, F_GET_SEALS);
  struct stat file {};
  if (seals < 0 || fstat(fd, &file) != 0) return 0;
  const bool anonymous = link_target(os::format("/proc/thread-self/fd/{}", fd)) == kAnonymousName;
  return (seals & F_SEAL_SHRINK) || anonymous ? file.st_size : 0;
}

dev_t internal_tmpfs() { return device_of_memfds<0>(); }

bool may_be_truncated(const os::Vma& vma) {
  // Anonymous huge pages have a file that nobody can open.
  if (vma.anonymous() || vma.device == device_of_memfds<MFD_HUGETLB>()) return false;
  // The kernel lets nobody write to the file of a running program. Its program headers lie in its
  // first mapping.
  static const std::optional<os::Vma> program = os::Maps().next(getauxval(AT_PHDR));
  return !program || vma.device != program->device || vma.inode != program->inode;
}

}  // namespace hv::mr
