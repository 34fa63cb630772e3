// The wrappers of libc's calls that list a folder or work in one, for the devices' files
// (device_files.hpp). glibc's scandir and glob call its own opendir, so they need wrappers too.
#include <dirent.h>
#include <glob.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "os/thread.hpp"
#include "shim/device_files.hpp"
#include "shim/next.hpp"

namespace hv::shim {
namespace {

using DirentFilter = int (*)(const dirent*);
using DirentOrder = int (*)(const dirent**, const dirent**);
using GlobErrorHandler = int (*)(const char*, int);

constinit Next<DIR*(const char*)> next_opendir("opendir");
constinit Next<DIR*(int)> next_fdopendir("fdopendir");
constinit Next<dirent*(DIR*)> next_readdir("readdir");
constinit Next<void(DIR*)> next_rewinddir("rewinddir");
constinit Next<int(DIR*)> next_closedir("closedir");
constinit Next<int(const char*, dirent***, DirentFilter, DirentOrder)> next_scandir("scandir");
constinit Next<int(const char*, int, GlobErrorHandler, glob_t*)> next_glob("glob", "GLIBC_2.27");
constinit Next<int(const char*)> next_chdir("chdir");
constinit Next<char*(char*, size_t)> next_getcwd("getcwd");

// Later, dlsym could run in a signal handler, or clear an error that dlerror is yet to give.
[[gnu::constructor]] void find_next_folder_functions() {
  find_all(next_opendir, next_fdopendir, next_readdir, next_rewinddir, next_closedir, next_scandir,
           next_glob, next_chdir, next_getcwd);
}

// Our entries of a folder that is open as a DIR. As with the DIR, one thread uses it at a time.
class FolderListing {
 public:
  explicit FolderListing(const sysfs::Resolved& folder) : is_ours_(folder.is_ours()) {
    if (is_ours_) {
      add(".", folder.path, S_IFDIR);
      add("..", folder.path.substr(0, folder.path.rfind('/')), S_IFDIR);
    }
    for (const sysfs::Node& node : folder.node->entries()) {
      if (node.kind != sysfs::Node::Kind::kKernelFolder)
        add(node.name, folder.path + '/' + node.name, mode_of(node.kind));
    }
  }

  // A kernel folder gives its own entries first, but for those that ours hide.
  dirent* read(DIR* stream) {
    while (dirent* real = !is_ours_ && next_ == 0 ? next_readdir.get()(stream) : nullptr) {
      const auto hides = [&](const dirent& ours) {
        return std::strcmp(ours.d_name, real->d_name) == 0;
      };
      if (std::ranges::none_of(entries_, hides)) return real;
    }
    return next_ < entries_.size() ? &entries_[next_++] : nullptr;
  }
  void rewind() { next_ = 0; }

 private:
  void add(std::string_view name, std::string_view path, mode_t mode) {
    dirent& entry = entries_.emplace_back();
    entry.d_ino = inode_of(path);
    entry.d_reclen = sizeof entry;
    entry.d_type = static_cast<unsigned char>(IFTODT(mode));
    name.copy(entry.d_name, sizeof entry.d_name - 1);
  }

  const bool is_ours_;
  std::vector<dirent> entries_;
  size_t next_ = 0;
};

// The DIRs that have a listing. It has no lock, so that it is whole in a forked child. The
// program's own hand-over of a DIR between threads orders the uses of that DIR's slot.
class OpenListings {
 public:
  // False if the table is full.
  bool add(DIR* stream, std::unique_ptr<FolderListing> listing) {
    for (OpenStream& slot : slots_) {
      // Acquire: the last user of the slot has finished with `listing`. Pairs with remove().
      if (DIR* none = nullptr;
          slot.stream.compare_exchange_strong(none, stream, std::memory_order_acquire)) {
        slot.listing = listing.release();
        count_.fetch_add(1, std::memory_order_relaxed);
        return true;
      }
    }
    return false;
  }

  FolderListing* find(DIR* stream) {
    OpenStream* slot = slot_of(stream);
    return slot ? slot->listing : nullptr;
  }

  void remove(DIR* stream) {
    OpenStream* slot = slot_of(stream);
    if (!slot) return;
    delete slot->listing;
    count_.fetch_sub(1, std::memory_order_relaxed);
    slot->stream.store(nullptr, std::memory_order_release);  // Pairs with add().
  }

 private:
  struct OpenStream {
    std::atomic<DIR*> stream{nullptr};
    FolderListing* listing = nullptr;
  };

  // Relaxed: a thread looks only for a DIR that it has added, or has been handed.
  OpenStream* slot_of(DIR* stream) {
    if (count_.load(std::memory_order_relaxed) == 0 || !stream) return nullptr;
    for (OpenStream& slot : slots_) {
      if (slot.stream.load(std::memory_order_relaxed) == stream) return &slot;
    }
    return nullptr;
  }

  std::atomic<unsigned> count_{0};
  std::array<OpenStream, 256> slots_{};
};
constinit OpenListings open_listings{};

// Gives a stream that has just been opened our entries of its folder, if there are any.
DIR* with_our_entries(DIR* stream) {
  const auto folder = stream ? find_open_device_file(dirfd(stream)) : std::nullopt;
  if (!folder) return stream;
  const os::NoCancel no_cancel;  // Making the entries closes descriptors, in destructors.
  int error = EMFILE;
  try {
    if (open_listings.add(stream, std::make_unique<FolderListing>(*folder))) return stream;
  } catch (const std::exception&) {
    error = ENOMEM;
  }
  next_closedir.get()(stream);
  return errno = error, nullptr;
}

// False if a folder cannot have entries of ours, which spares most opendir calls a look at /proc.
bool may_have_our_entries(std::string_view path) {
  return path.starts_with("/sys/") || path.starts_with("/dev") ||
         (!path.starts_with('/') && may_have_device_files());
}

// scandir, for a stream that it closes. The result is made with malloc, since the caller frees it.
int scan(DIR* opened, dirent*** result, DirentFilter filter, DirentOrder order) try {
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(opened, closedir);
  std::vector<std::unique_ptr<dirent, void (*)(void*)>> kept;
  while (const dirent* entry = readdir(stream.get())) {
    if (filter && filter(entry) == 0) continue;
    auto& copy = kept.emplace_back(nullptr, std::free);
    copy.reset(static_cast<dirent*>(std::calloc(1, sizeof(dirent))));
    if (!copy) return errno = ENOMEM, -1;
    std::memcpy(copy.get(), entry, offsetof(dirent, d_name) + std::strlen(entry->d_name));
  }
  *result = static_cast<dirent**>(std::calloc(kept.size() + 1, sizeof(dirent*)));
  if (!*result) return errno = ENOMEM, -1;
  std::ranges::transform(kept, *result, [](auto& entry) { return entry.release(); });
  const auto before = [order](const dirent* one, const dirent* other) {
    return order(&one, &other) < 0;
  };
  if (order) std::stable_sort(*result, *result + kept.size(), before);
  return static_cast<int>(kept.size());
} catch (const std::bad_alloc&) {
  return errno = ENOMEM, -1;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

DIR* fdopendir(int fd) {
  DIR* stream = next_fdopendir.get()(fd);
  return may_have_device_files() || may_have_parent_folder() ? with_our_entries(stream) : stream;
}

DIR* opendir(const char* path) {
  const std::optional<sysfs::Resolved> found = find_device_file(AT_FDCWD, path);
  const auto kernel = [](const char* real) {
    DIR* stream = next_opendir.get()(real);
    return stream && may_have_our_entries(real) ? with_our_entries(stream) : stream;
  };
  if (!found) return kernel(path);
  const auto ours = [&]() -> DIR* {
    const int fd = open_device_file(*found, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR* stream = fd >= 0 ? next_fdopendir.get()(fd) : nullptr;
    if (fd >= 0 && !stream) close(fd);
    return with_our_entries(stream);
  };
  return answer<DIR*>(*found, nullptr, ours, kernel);
}

dirent* readdir(DIR* stream) {
  FolderListing* listing = open_listings.find(stream);
  return listing ? listing->read(stream) : next_readdir.get()(stream);
}

dirent64* readdir64(DIR* stream) { return reinterpret_cast<dirent64*>(readdir(stream)); }

void rewinddir(DIR* stream) noexcept {
  if (FolderListing* listing = open_listings.find(stream)) listing->rewind();
  next_rewinddir.get()(stream);
}

int closedir(DIR* stream) {
  open_listings.remove(stream);
  return next_closedir.get()(stream);
}

int scandir(const char* path, dirent*** result, DirentFilter filter, DirentOrder order) {
  if (!may_have_our_entries(path) && !find_device_file(AT_FDCWD, path))
    return next_scandir.get()(path, result, filter, order);
  DIR* stream = opendir(path);
  return stream ? scan(stream, result, filter, order) : -1;
}

int scandir64(const char* path, dirent64*** result, int (*filter)(const dirent64*),
              int (*order)(const dirent64**, const dirent64**)) {
  return scandir(path, reinterpret_cast<dirent***>(result), reinterpret_cast<DirentFilter>(filter),
                 reinterpret_cast<DirentOrder>(order));
}

int glob(const char* pattern, int flags, GlobErrorHandler on_error, glob_t* result) noexcept {
  asm("" : "+r"(pattern), "+r"(result));  // glibc refuses null ones, so keep the tests.
  if (!pattern || !result || (flags & GLOB_ALTDIRFUNC) || !may_have_our_entries(pattern))
    return next_glob.get()(pattern, flags, on_error, result);
  result->gl_opendir = [](const char* path) -> void* { return opendir(path); };
  result->gl_readdir = [](void* stream) { return readdir(static_cast<DIR*>(stream)); };
  result->gl_closedir = [](void* stream) { closedir(static_cast<DIR*>(stream)); };
  result->gl_stat = stat;
  result->gl_lstat = lstat;
  const int error = next_glob.get()(pattern, flags | GLOB_ALTDIRFUNC, on_error, result);
  result->gl_flags &= ~GLOB_ALTDIRFUNC;
  return error;
}

int glob64(const char* pattern, int flags, GlobErrorHandler on_error, glob64_t* result) noexcept {
  return glob(pattern, flags, on_error, reinterpret_cast<glob_t*>(result));
}

int chdir(const char* path) noexcept {
  const std::optional<sysfs::Resolved> found = find_device_file(AT_FDCWD, path);
  if (!found) return next_chdir.get()(path);
  const auto ours = [&] {
    const os::NoCancel no_cancel;  // close is a cancellation point, and chdir is not.
    const int fd = open_device_file(*found, O_PATH | O_DIRECTORY | O_CLOEXEC);
    const int result = fd >= 0 ? fchdir(fd) : -1;
    if (fd >= 0) close(fd);
    return result;
  };
  return answer(*found, -1, ours, next_chdir.get());
}

char* getcwd(char* buffer, size_t size) noexcept {
  char* real = next_getcwd.get()(buffer, size);
  // The kernel sees one of our folders as deleted.
  const auto found = !real && errno == ENOENT ? find_open_device_file(AT_FDCWD) : std::nullopt;
  if (!found) return real;
  const size_t needed = found->path.size() + 1;
  if (size != 0 && size < needed) return errno = ERANGE, nullptr;
  if (!buffer) buffer = static_cast<char*>(std::malloc(std::max(size, needed)));
  return buffer ? static_cast<char*>(std::memcpy(buffer, found->path.c_str(), needed)) : nullptr;
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace hv::shim
