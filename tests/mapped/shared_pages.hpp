// Memory of each kind that is shareable without the device's help.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "promises/proc.hpp"
#include "promises/restrictions.hpp"
#include "support/buffer.hpp"
#include "support/failure.hpp"

namespace hv::test {

enum class Kind {
  kFile,          // has a path, and no descriptor
  kUnlinkedFile,  // has a descriptor, and no path
  kPosixShm,
  kMemfd,
  kSealedMemfd,
  kSystemV,
  kAnonymous,
  kHugePages,
};

inline constexpr std::array kKinds{Kind::kFile,      Kind::kUnlinkedFile, Kind::kPosixShm,
                                   Kind::kMemfd,     Kind::kSealedMemfd,  Kind::kSystemV,
                                   Kind::kAnonymous, Kind::kHugePages};

inline std::string name_of(Kind kind) {
  constexpr std::array kNames{"File",        "UnlinkedFile", "PosixShm",  "Memfd",
                              "SealedMemfd", "SystemV",      "Anonymous", "HugePages"};
  return kNames.at(static_cast<size_t>(kind));
}

// A multiple of every kind's page size.
inline constexpr size_t kHugePage = 2 << 20;

class SharedPages {
 public:
  explicit SharedPages(Kind kind, size_t size = kHugePage) {
    void* start = nullptr;
    if (kind == Kind::kSystemV) {
      const int id = shmget(IPC_PRIVATE, size, 0600);
      start = shmat(id, nullptr, 0);
      shmctl(id, IPC_RMID, nullptr);
    } else {
      if (kind != Kind::kAnonymous) create_file(kind, size);
      start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                   MAP_SHARED | (fd_ < 0 ? MAP_ANONYMOUS : 0), fd_, 0);
      if (!path_.empty()) close(std::exchange(fd_, -1));
    }
    require(start != MAP_FAILED, "mapping shared memory");
    bytes_ = {static_cast<uint8_t*>(start), size};
  }
  SharedPages(const SharedPages&) = delete;
  SharedPages& operator=(const SharedPages&) = delete;
  ~SharedPages() {
    munmap(bytes_.data(), bytes_.size());
    if (fd_ >= 0) close(fd_);
    if (!path_.empty()) unlink(path_.c_str());
  }

  Bytes all() const { return bytes_; }
  int fd() const { return fd_; }
  const std::string& path() const { return path_; }

 private:
  void create_file(Kind kind, size_t size) {
    if (kind == Kind::kFile || kind == Kind::kUnlinkedFile || kind == Kind::kPosixShm) {
      path_ = kind == Kind::kPosixShm ? "/dev/shm" : std::filesystem::temp_directory_path();
      path_ += "/hostverbs-test-XXXXXX";
      fd_ = mkstemp(path_.data());
      if (kind == Kind::kUnlinkedFile) unlink(std::exchange(path_, {}).c_str());
    } else {
      fd_ = memfd_create("test", MFD_ALLOW_SEALING | (kind == Kind::kHugePages ? MFD_HUGETLB : 0));
    }
    require_zero(ftruncate(fd_, static_cast<off_t>(size)), "ftruncate");
    if (kind == Kind::kSealedMemfd) require_zero(fcntl(fd_, F_ADD_SEALS, F_SEAL_SHRINK), "fcntl");
  }

  Bytes bytes_;
  int fd_ = -1;
  std::string path_;
};

// Whether this process can have such memory, and a peer can then map it.
inline bool can_export(Kind kind) {
  if (kind != Kind::kAnonymous && kind != Kind::kHugePages) return true;
  try {
    const SharedPages pages(kind);
    if (kind == Kind::kHugePages) return true;
  } catch (const std::exception&) {
    return false;
  }
  std::error_code denied;
  return exists(std::filesystem::directory_iterator("/proc/self/map_files")->path(), denied);
}

// What a mapping shows of its file. A System V segment's inode number may be 0.
struct FileName {
  explicit FileName(const Mapping& mapping) : inode(mapping.inode) {
    mapping.name.copy(name.data(), name.size() - 1);
  }
  FileName() = default;

  size_t mappings_in(pid_t pid) const {
    return std::ranges::count_if(mappings_of(pid), [&](const Mapping& mapping) {
      return mapping.inode == inode && mapping.name == name.data();
    });
  }
  size_t descriptors_in(pid_t pid) const {
    return std::ranges::count_if(descriptors_of(pid), [&](const Descriptor& descriptor) {
      return descriptor.inode == inode && descriptor.target.starts_with(name.data());
    });
  }

  ino_t inode = 0;
  std::array<char, 256> name{};
};

// Whether the mapping at an address has a two-letter flag among its VmFlags (proc(5)).
inline bool has_flag(uint64_t address, const std::string& flag) {
  std::ostringstream range;
  range << '\n' << std::hex << mapping_at(reinterpret_cast<void*>(address)).start << '-';
  const std::string smaps = read_file("/proc/self/smaps");
  const size_t line = smaps.find("VmFlags:", smaps.find(range.str()));
  return smaps.find(' ' + flag, line) < smaps.find('\n', line);
}

}  // namespace hv::test
