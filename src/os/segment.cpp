#include "os/segment.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <span>

#include "os/atomic.hpp"
#include "os/error.hpp"

namespace hv::os {
namespace {

Fd create_file() {
  // Growing a file past the limit would raise SIGXFSZ.
  rlimit limit{};
  checked(getrlimit(RLIMIT_FSIZE, &limit), "getrlimit");
  if (kSegmentSize > limit.rlim_cur)
    throw Error(EFBIG, "the file size limit (ulimit -f)", kSegmentSize, limit.rlim_cur);

  Fd fd = Fd::uninherited(
      checked(memfd_create(kSegmentName, MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create"));
  checked(ftruncate(fd.get(), kSegmentSize), "ftruncate");
  checked(fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL), "F_ADD_SEALS");
  return fd;
}

// Small blocks are packed closely, as each QP has two. The unused pages of a large one cost
// nothing.
size_t rounded_up(size_t size) {
  if (size > page_size()) return std::bit_ceil(size);
  return (std::max<size_t>(size, 1) + kCacheLinePair - 1) / kCacheLinePair * kCacheLinePair;
}

// Gives a range back to the system. It then reads as zeros.
bool punch_hole(int fd, uint64_t offset, uint64_t size) {
  return fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, size) == 0;
}

}  // namespace

Mapping map_segment(int fd) {
  // A file that could shrink would turn a later access into SIGBUS.
  struct stat file {};
  checked(fstat(fd, &file), "fstat");
  const int seals = checked(fcntl(fd, F_GET_SEALS), "F_GET_SEALS");
  const auto size = static_cast<uint64_t>(file.st_size);
  if (size < kSegmentSize || !(seals & F_SEAL_SHRINK)) {
    throw Error(EPROTO, "the check of a segment's size and seals");
  }
  Mapping mapping = Mapping::shared(fd, 0, kSegmentSize);
  if (!mapping) throw Error(errno, "mmap of 4 GiB of addresses");
  return mapping;
}

Segment::Segment(size_t reserved)
    : fd_(create_file()), mapping_(map_segment(fd_.get())), unused_(reserved) {}

uint32_t Segment::allocate(size_t size) {
  SizeClass& blocks = classes_[size];
  if (!blocks.free.empty()) {
    const uint32_t offset = blocks.free.back();
    blocks.free.pop_back();
    return offset;
  }
  const uint64_t alignment = size > page_size() ? page_size() : kCacheLinePair;
  const uint64_t offset = (unused_ + alignment - 1) & ~(alignment - 1);
  if (offset + size > kControlArea)
    throw Error(ENOMEM, "bytes of queues", offset + size, kControlArea);
  // Room for every block of the class, so that releasing one cannot fail.
  blocks.free.reserve(std::bit_ceil(++blocks.made));
  unused_ = offset + size;
  return static_cast<uint32_t>(offset);
}

Segment::Pin Segment::pin(uint32_t offset) {
  Pinned& block = pinned_[offset];
  ++block.pins;
  return {&block, [this, offset](Pinned* unpinned) {
            if (--unpinned->pins > 0) return;
            const size_t size = pinned_.extract(offset).mapped().released_size;
            if (size > 0) release(offset, size);
          }};
}

void Segment::release(uint32_t offset, size_t size) {
  if (const auto block = pinned_.find(offset); block != pinned_.end()) {
    block->second.released_size = size;
    return;
  }
  if (size <= 4 * page_size() || lost() || !punch_hole(fd(), offset, size)) {
    // Relaxed: a poller's unlocked look at a ring that has just been resized may still land here.
    for (uint64_t& word : std::span(view().at<uint64_t>(offset), size / sizeof(uint64_t))) {
      std::atomic_ref(word).store(0, std::memory_order_relaxed);
    }
  }
  classes_.at(size).free.push_back(offset);
}

Segment::Block::Block(Segment& segment, size_t size)
    : segment_(&segment), size_(rounded_up(size)), offset_(segment.allocate(size_)) {}

Segment::Block::Block(Block&& other) noexcept
    : segment_(std::exchange(other.segment_, nullptr)),
      size_(other.size_),
      offset_(other.offset_) {}

Segment::Block& Segment::Block::operator=(Block&& other) noexcept {
  std::swap(segment_, other.segment_);
  std::swap(size_, other.size_);
  std::swap(offset_, other.offset_);
  return *this;
}

Segment::Block::~Block() {
  if (segment_) segment_->release(offset_, size_);
}

}  // namespace hv::os
