#include "os/maps.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <cerrno>
#include <cinttypes>
#include <cstdio>

#include "os/error.hpp"
#include "os/format.hpp"
#include "os/process.hpp"

namespace hv::os {
namespace {

// The kernel's struct procmap_query, which older headers lack.
struct Query {
  uint64_t size = sizeof(Query);
  uint64_t query_flags = 0x10;  // PROCMAP_QUERY_COVERING_OR_NEXT_VMA
  uint64_t query_addr = 0;
  uint64_t vma_start = 0, vma_end = 0, vma_flags = 0, vma_page_size = 0, vma_offset = 0, inode = 0;
  uint32_t dev_major = 0, dev_minor = 0, vma_name_size = 0, build_id_size = 0;
  uint64_t vma_name_addr = 0, build_id_addr = 0;
};
constexpr unsigned long kProcmapQuery = _IOWR('f', 17, Query);
constexpr uint64_t kVmaShared = 0x08;  // The three bits below it equal PROT_READ, WRITE and EXEC.

}  // namespace

bool maps_named_file(const Vma& vma) {
  // Anonymous shared memory, memfds and System V segments all live on the kernel's own tmpfs, whose
  // device number a new memfd shows.
  const Fd sample(memfd_create("hostverbs", MFD_CLOEXEC));
  struct stat internal {};
  return vma.shared && fstat(sample.get(), &internal) == 0 && vma.device != internal.st_dev;
}

// "self" has no mappings once the main thread has exited.
Maps::Maps(Method method)
    : fd_(open("/proc/thread-self/maps", O_RDONLY | O_CLOEXEC)), method_(method) {}

Maps::Maps(pid_t process, pid_t thread) : method_(Method::kQuery) {
  const std::string path = os::format("/proc/{}/maps", id_in_proc(process, thread));
  fd_ = Fd::uninherited(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd_ && (errno == EMFILE || errno == ENFILE || errno == ENOMEM))
    throw Error(errno, "opening /proc/*/maps");
}

std::optional<Vma> Maps::next(uintptr_t address) {
  if (method_ == Method::kQuery) {
    const std::optional<Vma> vma = query(address);
    if (vma || errno == ENOENT) return vma;
    method_ = Method::kText;
  }
  while (!last_ || last_->range.end <= address) {
    last_ = read_line();
    if (!last_) break;
  }
  return last_;
}

void Maps::rewind() {
  if (method_ == Method::kText) lseek(fd_.get(), 0, SEEK_SET);
  last_.reset();
  unread_ = {};
}

std::optional<Vma> Maps::query(uintptr_t address) {
  Query answer{.query_addr = address};
  if (ioctl(fd_.get(), kProcmapQuery, &answer) != 0) return std::nullopt;
  return Vma{.range = {answer.vma_start, answer.vma_end},
             .protection = static_cast<int>(answer.vma_flags & (kVmaShared - 1)),
             .shared = (answer.vma_flags & kVmaShared) != 0,
             .device = makedev(answer.dev_major, answer.dev_minor),
             .inode = answer.inode,
             .offset = answer.vma_offset};
}

std::optional<Vma> Maps::read_line() {
  // Holds every field before the path.
  std::array<char, 128> line{};
  for (size_t length = 0;;) {
    if (unread_.empty()) {
      const ssize_t size = read(fd_.get(), buffer_.data(), buffer_.size());
      if (size <= 0) return std::nullopt;
      unread_ = {buffer_.data(), static_cast<size_t>(size)};
    }
    const size_t end = unread_.find('\n');
    length += unread_.substr(0, end).copy(line.data() + length, line.size() - 1 - length);
    unread_.remove_prefix(end == std::string_view::npos ? unread_.size() : end + 1);
    if (end != std::string_view::npos) break;
  }
  Vma vma;
  std::array<char, 5> mode{};
  unsigned major = 0;
  unsigned minor = 0;
  if (std::sscanf(line.data(), "%" SCNxPTR "-%" SCNxPTR " %4s %" SCNx64 " %x:%x %ju",
                  &vma.range.begin, &vma.range.end, mode.data(), &vma.offset, &major, &minor,
                  &vma.inode) != 7) {
    return std::nullopt;
  }
  vma.protection = (mode[0] == 'r' ? PROT_READ : 0) | (mode[1] == 'w' ? PROT_WRITE : 0) |
                   (mode[2] == 'x' ? PROT_EXEC : 0);
  vma.shared = mode[3] == 's';
  vma.device = makedev(major, minor);
  return vma;
}

}  // namespace hv::os
