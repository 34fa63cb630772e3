// The wrappers of libc that show the device's files (device_files.hpp). Each makes the program's
// own call first, and looks at the path only if the kernel has read it and turned it down.
#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <string_view>

#include "os/thread.hpp"
#include "shim/device_files.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

constinit Next<int(const char*, int)> next_access("access");
constinit Next<int(const char*, struct stat*)> next_stat("stat");
constinit Next<int(const char*, struct stat64*)> next_stat64("stat64");
constinit Next<int(int, const char*, int, unsigned, struct statx*)> next_statx("statx");
constinit Next<int(const char*, int, ...)> next_open("open");
constinit Next<DIR*(const char*)> next_opendir("opendir");
constinit Next<dirent*(DIR*)> next_readdir("readdir");
constinit Next<dirent64*(DIR*)> next_readdir64("readdir64");
constinit Next<int(DIR*)> next_closedir("closedir");

// Later, dlsym could run in a signal handler, or clear an error that dlerror is yet to give.
[[gnu::constructor]] void find_next_functions() {
  next_access.get(), next_stat.get(), next_stat64.get(), next_statx.get(), next_open.get();
  next_opendir.get(), next_readdir.get(), next_readdir64.get(), next_closedir.get();
}

// For a call that has just failed. With EACCES, the node is that of a real adapter.
std::optional<DeviceFile> turned_down(const char* path) {
  return errno == ENOENT || errno == EACCES ? device_file(path) : std::nullopt;
}

// For the calls that ask about a file, and give 0 or -1.
template <class Call>
int ask(const char* path, Call call) {
  const int result = call(path);
  const std::optional<DeviceFile> file = result == 0 ? std::nullopt : turned_down(path);
  return file ? call(file->stand_in) : result;
}

int open_attribute(const Line& line, int flags) {
  if ((flags & O_ACCMODE) != O_RDONLY) return errno = EACCES, -1;
  if (flags & O_DIRECTORY) return errno = ENOTDIR, -1;
  const os::NoCancel no_cancel;
  const int fd = memfd_create("hostverbs-attribute", flags & O_CLOEXEC ? MFD_CLOEXEC : 0);
  if (fd < 0 || (dprintf(fd, "%s\n", line.data()) > 0 && lseek(fd, 0, SEEK_SET) == 0)) return fd;
  close(fd);
  return -1;
}

// An open folder of the device's. The stream reads the stand-in, whose other entries we leave out.
struct OpenFolder {
  std::atomic<DIR*> stream;
  Line name;
};
constinit std::array<OpenFolder, 8> listings{};

OpenFolder* listing_of(DIR* stream) {
  for (OpenFolder& listing : listings) {
    if (listing.stream == stream) return &listing;
  }
  return nullptr;
}

DIR* open_listing(const DeviceFile& folder) {
  DIR* stream = next_opendir.get()(folder.stand_in);
  if (!stream) return nullptr;
  for (OpenFolder& listing : listings) {
    if (DIR* none = nullptr; listing.stream.compare_exchange_strong(none, stream)) {
      listing.name = folder.line;
      return stream;
    }
  }
  next_closedir.get()(stream);
  return errno = EMFILE, nullptr;
}

template <class Entry>
Entry* read_entry(Entry* (*next)(DIR*), DIR* stream) {
  const OpenFolder* listing = listing_of(stream);
  for (;;) {
    Entry* entry = next(stream);
    if (!entry || !listing) return entry;
    const std::string_view name = entry->d_name;
    if (name == "." || name == ".." || name == listing->name.data()) return entry;
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int access(const char* path, int mode) noexcept {
  return ask(path, [&](const char* file) { return next_access.get()(file, mode); });
}

int stat(const char* path, struct stat* status) noexcept {
  return ask(path, [&](const char* file) { return next_stat.get()(file, status); });
}

int stat64(const char* path, struct stat64* status) noexcept {
  return ask(path, [&](const char* file) { return next_stat64.get()(file, status); });
}

// What `stat` is in programs built for glibc before 2.33, as conda's are. On 64-bit machines the
// struct has only one version.
int __xstat(int /*version*/, const char* path, struct stat* status) noexcept {
  return stat(path, status);
}

int statx(int folder, const char* path, int flags, unsigned mask, struct statx* status) noexcept {
  const auto call = [&](const char* file) {
    return next_statx.get()(folder, file, flags, mask, status);
  };
  return flags & AT_EMPTY_PATH ? call(path) : ask(path, call);  // That flag allows a null path.
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const bool creates = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
  const mode_t mode = creates ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  const int fd = next_open.get()(path, flags, mode);
  const std::optional<DeviceFile> file = fd >= 0 ? std::nullopt : turned_down(path);
  // The node stays shut: whoever opens it means to talk to a kernel driver.
  return file && file->kind == DeviceFile::Kind::kAttribute ? open_attribute(file->line, flags)
                                                            : fd;
}

DIR* opendir(const char* path) {
  DIR* stream = next_opendir.get()(path);
  const std::optional<DeviceFile> file = stream ? std::nullopt : turned_down(path);
  return file ? open_listing(*file) : stream;
}

dirent* readdir(DIR* stream) { return read_entry(next_readdir.get(), stream); }
dirent64* readdir64(DIR* stream) { return read_entry(next_readdir64.get(), stream); }

int closedir(DIR* stream) {
  if (OpenFolder* listing = listing_of(stream)) listing->stream = nullptr;
  return next_closedir.get()(stream);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hv::shim
