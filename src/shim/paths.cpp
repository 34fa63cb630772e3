// The wrappers of libc's calls that take a path, which show the devices' files (device_files.hpp).
// Our files hide those of real adapters, which a program on hostverbs could not open. On the 64-bit
// machines that we run on, each function whose name ends in 64 equals the one without.
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <climits>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "shim/device_files.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

constinit Next<int(const char*, int, ...)> next_open("open");
constinit Next<int(int, const char*, int, ...)> next_openat("openat");
constinit Next<FILE*(const char*, const char*)> next_fopen("fopen");
constinit Next<int(const char*, int)> next_access("access");
constinit Next<int(const char*, int)> next_eaccess("eaccess");
constinit Next<int(int, const char*, int, int)> next_faccessat("faccessat");
constinit Next<int(const char*, struct stat*)> next_stat("stat");
constinit Next<int(const char*, struct stat*)> next_lstat("lstat");
constinit Next<int(int, struct stat*)> next_fstat("fstat");
constinit Next<int(int, const char*, struct stat*, int)> next_fstatat("fstatat");
constinit Next<int(int, const char*, int, unsigned, struct statx*)> next_statx("statx");
constinit Next<ssize_t(const char*, char*, size_t)> next_readlink("readlink");
constinit Next<ssize_t(int, const char*, char*, size_t)> next_readlinkat("readlinkat");
// Not realpath: dlsym may give its first version, which takes no null buffer.
constinit Next<char*(const char*)> next_canonicalize("canonicalize_file_name");
constinit Next<char*(const char*, char*)> next_realpath("realpath");
constinit Next<ssize_t(const char*, const char*, void*, size_t)> next_getxattr("getxattr");
constinit Next<ssize_t(const char*, const char*, void*, size_t)> next_lgetxattr("lgetxattr");
constinit Next<ssize_t(const char*, char*, size_t)> next_listxattr("listxattr");
constinit Next<ssize_t(const char*, char*, size_t)> next_llistxattr("llistxattr");

// Later, dlsym could run in a signal handler, or clear an error that dlerror is yet to give.
[[gnu::constructor]] void find_next_path_functions() {
  find_all(next_open, next_openat, next_fopen, next_access, next_eaccess, next_faccessat, next_stat,
           next_lstat, next_fstat, next_fstatat, next_statx, next_readlink, next_readlinkat,
           next_canonicalize, next_realpath, next_getxattr, next_lgetxattr, next_listxattr,
           next_llistxattr);
}

// For a call that only asks about a file. The kernel is asked first, since some programs pass a
// pointer just to learn from EFAULT whether it is mapped.
template <class Kernel, class Ours>
auto ask(int folder, const char* path, bool follow, Kernel kernel, Ours ours) {
  using Result = decltype(kernel(path));
  const int error = errno;
  const Result result = kernel(path);
  if (result < 0 && errno == EFAULT) return result;
  const std::optional<sysfs::Resolved> found = find_device_file(folder, path, follow);
  if (!found) return result;
  errno = error;
  return answer(
      *found, Result{-1}, [&]() -> Result { return ours(*found); }, kernel);
}

template <class Kernel>
int open_with(int folder, const char* path, int flags, Kernel kernel) {
  const auto found = find_device_file(folder, path, !(flags & O_NOFOLLOW));
  if (!found) return kernel(path);
  return answer(
      *found, -1, [&] { return open_device_file(*found, flags); }, kernel);
}

int open_path(const char* path, int flags, mode_t mode) {
  return open_with(AT_FDCWD, path, flags,
                   [&](const char* real) { return next_open.get()(real, flags, mode); });
}

int open_in(int folder, const char* path, int flags, mode_t mode) {
  return open_with(folder, path, flags,
                   [&](const char* real) { return next_openat.get()(folder, real, flags, mode); });
}

// The last argument of open, which only a call that creates a file has.
#define HV_MODE_ARGUMENT(flags, mode)                                      \
  va_list rest;                                                            \
  va_start(rest, flags);                                                   \
  const mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(rest, mode_t) : 0; \
  va_end(rest)

template <class Kernel>
int access_with(int folder, const char* path, int mode, bool follow, Kernel kernel) {
  return ask(folder, path, follow, kernel,
             [&](const sysfs::Resolved& found) { return check_access(found, mode); });
}

// An open node of ours is a deleted file, so only such a descriptor needs a look.
std::optional<struct stat> status_of_open(int fd, nlink_t links) {
  if (links != 0 || !may_have_device_files()) return std::nullopt;
  const std::optional<sysfs::Resolved> found = find_open_device_file(fd);
  return found && found->is_ours() ? std::optional(status_of(*found)) : std::nullopt;
}

template <class Kernel>
int stat_with(int folder, const char* path, bool follow, struct stat* status, Kernel kernel) {
  return ask(folder, path, follow, kernel,
             [&](const sysfs::Resolved& found) { return *status = status_of(found), 0; });
}

void fill(struct statx& extended, const struct stat& status) {
  extended = {.stx_mask = STATX_BASIC_STATS,
              .stx_blksize = static_cast<uint32_t>(status.st_blksize),
              .stx_nlink = static_cast<uint32_t>(status.st_nlink),
              .stx_mode = static_cast<uint16_t>(status.st_mode),
              .stx_ino = status.st_ino,
              .stx_size = static_cast<uint64_t>(status.st_size),
              .stx_blocks = static_cast<uint64_t>(status.st_blocks),
              .stx_rdev_major = major(status.st_rdev),
              .stx_rdev_minor = minor(status.st_rdev),
              .stx_dev_major = major(status.st_dev),
              .stx_dev_minor = minor(status.st_dev)};
}

// True if a call that has succeeded was about its descriptor. That flag allows a null path.
bool names_descriptor(const char* path, int flags) {
  asm("" : "+r"(path));  // libc declares the path not null, so the test would be optimized away.
  return (flags & AT_EMPTY_PATH) && (!path || *path == '\0');
}

// The kernel is not asked first, since programs pass one buffer as both `path` and `text`.
template <class Kernel>
ssize_t readlink_with(int folder, const char* path, char* text, size_t size, Kernel kernel) {
  const std::optional<sysfs::Resolved> found = find_device_file(folder, path, false);
  if (!found) return kernel(path);
  const auto ours = [&]() -> ssize_t {
    if (found->node->kind != sysfs::Node::Kind::kLink) return errno = EINVAL, -1;
    return static_cast<ssize_t>(found->node->text().value_or("").copy(text, size));
  };
  return answer(*found, ssize_t{-1}, ours, kernel);
}

// Our files have no extended attributes, for which `ls -l` asks.
ssize_t no_such_attribute(const sysfs::Resolved&) { return errno = ENODATA, -1; }
ssize_t no_attributes(const sysfs::Resolved&) { return 0; }

struct stat* plain(struct stat64* status) {
  return reinterpret_cast<struct stat*>(status);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int open(const char* path, int flags, ...) {
  HV_MODE_ARGUMENT(flags, mode);
  return open_path(path, flags, mode);
}

int open64(const char* path, int flags, ...) {
  HV_MODE_ARGUMENT(flags, mode);
  return open_path(path, flags, mode);
}

int openat(int folder, const char* path, int flags, ...) {
  HV_MODE_ARGUMENT(flags, mode);
  return open_in(folder, path, flags, mode);
}

int openat64(int folder, const char* path, int flags, ...) {
  HV_MODE_ARGUMENT(flags, mode);
  return open_in(folder, path, flags, mode);
}

FILE* fopen(const char* path, const char* mode) {
  const auto kernel = [&](const char* real) { return next_fopen.get()(real, mode); };
  const std::optional<sysfs::Resolved> found = find_device_file(AT_FDCWD, path);
  if (!found) return kernel(path);
  const auto ours = [&]() -> FILE* {
    const bool reads = *mode == 'r' && !std::strchr(mode, '+');
    const int fd = open_device_file(
        *found, (reads ? O_RDONLY : O_RDWR) | (std::strchr(mode, 'e') ? O_CLOEXEC : 0));
    FILE* stream = fd >= 0 ? fdopen(fd, "r") : nullptr;
    if (fd >= 0 && !stream) close(fd);
    return stream;
  };
  return answer<FILE*>(*found, nullptr, ours, kernel);
}

FILE* fopen64(const char* path, const char* mode) { return fopen(path, mode); }

int access(const char* path, int mode) noexcept {
  return access_with(AT_FDCWD, path, mode, true,
                     [&](const char* real) { return next_access.get()(real, mode); });
}

int eaccess(const char* path, int mode) noexcept {
  return access_with(AT_FDCWD, path, mode, true,
                     [&](const char* real) { return next_eaccess.get()(real, mode); });
}

int euidaccess(const char* path, int mode) noexcept { return eaccess(path, mode); }

int faccessat(int folder, const char* path, int mode, int flags) noexcept {
  return access_with(folder, path, mode, !(flags & AT_SYMLINK_NOFOLLOW), [&](const char* real) {
    return next_faccessat.get()(folder, real, mode, flags);
  });
}

int stat(const char* path, struct stat* status) noexcept {
  return stat_with(AT_FDCWD, path, true, status,
                   [&](const char* real) { return next_stat.get()(real, status); });
}

int lstat(const char* path, struct stat* status) noexcept {
  return stat_with(AT_FDCWD, path, false, status,
                   [&](const char* real) { return next_lstat.get()(real, status); });
}

int fstat(int fd, struct stat* status) noexcept {
  const int result = next_fstat.get()(fd, status);
  if (result == 0) *status = status_of_open(fd, status->st_nlink).value_or(*status);
  return result;
}

int fstatat(int folder, const char* path, struct stat* status, int flags) noexcept {
  const int result =
      stat_with(folder, path, !(flags & AT_SYMLINK_NOFOLLOW), status,
                [&](const char* real) { return next_fstatat.get()(folder, real, status, flags); });
  if (result == 0 && names_descriptor(path, flags))
    *status = status_of_open(folder, status->st_nlink).value_or(*status);
  return result;
}

int statx(int folder, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
  const int result = ask(
      folder, path, !(flags & AT_SYMLINK_NOFOLLOW),
      [&](const char* real) { return next_statx.get()(folder, real, flags, mask, status); },
      [&](const sysfs::Resolved& found) { return fill(*status, status_of(found)), 0; });
  if (result == 0 && names_descriptor(path, flags)) {
    if (const auto ours = status_of_open(folder, status->stx_nlink)) fill(*status, *ours);
  }
  return result;
}

int stat64(const char* path, struct stat64* status) noexcept { return stat(path, plain(status)); }
int lstat64(const char* path, struct stat64* status) noexcept { return lstat(path, plain(status)); }
int fstat64(int fd, struct stat64* status) noexcept { return fstat(fd, plain(status)); }
int fstatat64(int folder, const char* path, struct stat64* status, int flags) noexcept {
  return fstatat(folder, path, plain(status), flags);
}

ssize_t readlink(const char* path, char* text, size_t size) noexcept {
  return readlink_with(AT_FDCWD, path, text, size,
                       [&](const char* real) { return next_readlink.get()(real, text, size); });
}

ssize_t readlinkat(int folder, const char* path, char* text, size_t size) noexcept {
  return readlink_with(folder, path, text, size, [&](const char* real) {
    return next_readlinkat.get()(folder, real, text, size);
  });
}

char* realpath(const char* path, char* resolved) noexcept {
  const auto kernel = [&](const char* real) {
    return resolved ? next_realpath.get()(real, resolved) : next_canonicalize.get()(real);
  };
  const std::optional<sysfs::Resolved> found = find_device_file(AT_FDCWD, path);
  if (!found) return kernel(path);
  const auto ours = [&] {
    if (!resolved) return strdup(found->path.c_str());
    resolved[found->path.copy(resolved, PATH_MAX - 1)] = '\0';
    return resolved;
  };
  return answer<char*>(*found, nullptr, ours, kernel);
}

char* canonicalize_file_name(const char* path) noexcept { return realpath(path, nullptr); }

ssize_t getxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  const auto kernel = [&](const char* real) {
    return next_getxattr.get()(real, name, value, size);
  };
  return ask(AT_FDCWD, path, true, kernel, no_such_attribute);
}

ssize_t lgetxattr(const char* path, const char* name, void* value, size_t size) noexcept {
  const auto kernel = [&](const char* real) {
    return next_lgetxattr.get()(real, name, value, size);
  };
  return ask(AT_FDCWD, path, false, kernel, no_such_attribute);
}

ssize_t listxattr(const char* path, char* names, size_t size) noexcept {
  const auto kernel = [&](const char* real) { return next_listxattr.get()(real, names, size); };
  return ask(AT_FDCWD, path, true, kernel, no_attributes);
}

ssize_t llistxattr(const char* path, char* names, size_t size) noexcept {
  const auto kernel = [&](const char* real) { return next_llistxattr.get()(real, names, size); };
  return ask(AT_FDCWD, path, false, kernel, no_attributes);
}

// What programs built with _FORTIFY_SOURCE call. Each ends the process where glibc's would.
[[noreturn]] void __chk_fail();

int __open_2(const char* path, int flags) {
  if (__OPEN_NEEDS_MODE(flags)) __chk_fail();
  return open_path(path, flags, 0);
}
int __openat_2(int folder, const char* path, int flags) {
  if (__OPEN_NEEDS_MODE(flags)) __chk_fail();
  return open_in(folder, path, flags, 0);
}
int __open64_2(const char* path, int flags) { return __open_2(path, flags); }
int __openat64_2(int folder, const char* path, int flags) {
  return __openat_2(folder, path, flags);
}
ssize_t __readlink_chk(const char* path, char* text, size_t size, size_t room) noexcept {
  if (size > room) __chk_fail();
  return readlink(path, text, size);
}
ssize_t __readlinkat_chk(int folder, const char* path, char* text, size_t size,
                         size_t room) noexcept {
  if (size > room) __chk_fail();
  return readlinkat(folder, path, text, size);
}
char* __realpath_chk(const char* path, char* resolved, size_t room) noexcept {
  if (room < PATH_MAX) __chk_fail();
  return realpath(path, resolved);
}

// What the stat calls are in programs built for glibc before 2.33, as conda's are. The first
// argument is the struct's version, of which 64-bit machines have only one.
int __xstat(int, const char* path, struct stat* status) noexcept { return stat(path, status); }
int __xstat64(int, const char* path, struct stat* status) noexcept { return stat(path, status); }
int __lxstat(int, const char* path, struct stat* status) noexcept { return lstat(path, status); }
int __lxstat64(int, const char* path, struct stat* status) noexcept { return lstat(path, status); }
int __fxstat(int, int fd, struct stat* status) noexcept { return fstat(fd, status); }
int __fxstat64(int, int fd, struct stat* status) noexcept { return fstat(fd, status); }
int __fxstatat(int, int folder, const char* path, struct stat* status, int flags) noexcept {
  return fstatat(folder, path, status, flags);
}
int __fxstatat64(int, int folder, const char* path, struct stat* status, int flags) noexcept {
  return fstatat(folder, path, status, flags);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hv::shim
