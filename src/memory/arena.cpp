#include "memory/arena.hpp"

#include <pthread.h>
#include <sys/stat.h>

#include "memory/page_mover.hpp"
#include "os/segment.hpp"
#include "os/thread.hpp"

namespace hv::memory {
namespace {

// Each index owns its own offsets, in strides far longer than a span. An mremap that bypasses the
// shim and grows moved pages therefore finds zeros, not another span.
constexpr uint64_t kOffsetsPerIndex = os::kSegmentSize / kMaxSpans;
constexpr uint64_t kStride = uint64_t{1} << 42;
constexpr uint64_t kLongestSpan = kStride / 2;
// Some tens of milliseconds of copying, which is well within the patience of a peer on the wire.
constexpr uint64_t kPart = 32 << 20;

// glibc's default kind prefers readers, which lets them nest.
pthread_rwlock_t arena_lock = PTHREAD_RWLOCK_INITIALIZER;
const Arena* current = nullptr;  // Guarded by arena_lock.
os::Relaxed<bool> used_once;

struct Writer {
  Writer() { pthread_rwlock_wrlock(&arena_lock); }
  ~Writer() { pthread_rwlock_unlock(&arena_lock); }
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;

  // A signal handler that forks would wait for its own thread.
  os::NoSignals no_signals;
};

}  // namespace

Arena::Reader::Reader() { pthread_rwlock_rdlock(&arena_lock); }
Arena::Reader::~Reader() { pthread_rwlock_unlock(&arena_lock); }
const Arena* Arena::Reader::arena() const { return current && current->live_ ? current : nullptr; }

bool Arena::ever_used() { return used_once; }

void Arena::forget_parent() {
  current = nullptr;
  // Other threads may have held it too, so it starts anew.
  pthread_rwlock_unlock(&arena_lock);
  pthread_rwlock_init(&arena_lock, nullptr);
}

Arena::Arena(int segment_fd, SpanTable& spans, Interlude interlude)
    : fd_(segment_fd), spans_(spans), interlude_(std::move(interlude)) {
  struct stat file {};
  checked(fstat(fd_, &file), "fstat");
  device_ = file.st_dev;
  inode_ = file.st_ino;
  const Writer writer;
  current = this;
}

Arena::~Arena() {
  const Writer writer;
  current = nullptr;
}

uint64_t Arena::offset_of(uint32_t index) const {
  return index * kOffsetsPerIndex + records_[index].spent * kStride;
}

uint64_t Arena::move_in(os::Range pages) {
  uint32_t index = 1;
  while (index < kMaxSpans &&
         (records_[index].id != 0 || records_[index].spent == kOffsetsPerIndex / kStride)) {
    ++index;
  }
  if (index == kMaxSpans) return 0;
  pages.end = std::min(pages.end, pages.begin + kLongestSpan);

  const Writer writer;
  used_once = true;
  // The record keeps up with the pages, since another thread may fork during a pause.
  Record& record = records_[index];
  record = {++serial_ * kMaxSpans + index, {pages.begin, pages.begin}, record.spent};
  used_ = std::max(used_, index + 1);
  ++live_;
  for (;; pause()) {
    const os::Range part{record.pages.end, std::min(record.pages.end + kPart, pages.end)};
    record.pages.end += move_onto_segment(part, fd_, offset_of(index) + record.pages.size());
    if (record.pages.end != part.end || part.end == pages.end) break;
  }
  if (record.pages.empty()) {
    --live_;
    return record.id = 0;
  }
  spans_[index].address = pages.begin;
  spans_[index].length = record.pages.size();
  spans_[index].offset = offset_of(index);
  return record.id;
}

void Arena::pause() const {
  // An allocator may call madvise, which takes the lock.
  pthread_rwlock_unlock(&arena_lock);
  interlude_();
  pthread_rwlock_wrlock(&arena_lock);
}

void Arena::release(os::Range range, const Coverage& regions) noexcept {
  const os::Range touched{os::page_floor(range.begin), os::page_ceiling(range.end)};
  for (uint32_t index = 1; index < used_; ++index) {
    const Record& record = records_[index];
    if (record.id == 0 || (record.pages & range).empty()) continue;
    const Writer writer;
    // Only the kernel knows what the program has unmapped, split or moved meanwhile.
    os::Maps maps;
    if (!maps) return;  // Out of descriptors. The pages work as they are, and the shim still knows.
    if (!regions.touches(record.pages)) {
      free_span(index, maps);
      continue;
    }
    // These are the program's again, so it could be unmapping them when the span's end comes.
    regions.for_each_free_pages(record.pages & touched, [&](os::Range pages) {
      maps.for_each(pages, [&](const os::Vma& vma) { restore(index, vma); });
    });
  }
}

void Arena::restore(uint32_t index, const os::Vma& vma) {
  if (!holds(vma) || vma.offset / kOffsetsPerIndex != index) return;
  for (uintptr_t at = vma.range.begin; at < vma.range.end; at += kPart) {
    if (at != vma.range.begin) pause();
    const Restored how = move_back(vma.within({at, at + kPart}), fd_);
    records_[index].mapped_privately |= how == Restored::kOnSegment;
  }
}

void Arena::free_span(uint32_t index, os::Maps& maps) {
  Record& record = records_[index];
  const std::optional<os::Vma> vma = maps.next(record.pages.begin);
  if (vma && vma->range == record.pages && span_at(*vma).id == record.id) {
    restore(index, *vma);
  } else {
    maps.rewind();
    maps.for_each(os::kAllAddresses, [&](const os::Vma& part) { restore(index, part); });
  }
  if (std::exchange(record.mapped_privately, false)) {
    ++record.spent;
  } else {
    os::punch_hole(fd_, offset_of(index), kStride);
  }
  record.id = 0;
  if (--live_ == 0) relocated_ = false;
}

bool Arena::holds(const os::Vma& vma) const {
  if (!vma.shared || vma.inode != inode_ || vma.device != device_) return false;
  const uint64_t index = vma.offset / kOffsetsPerIndex;
  // A Reach::Window starts just before a span, at the far end of another stride.
  return index < used_ && records_[index].id != 0 &&
         vma.offset - offset_of(static_cast<uint32_t>(index)) < kStride - os::page_size();
}

Arena::Found Arena::span_at(const os::Vma& vma) const {
  if (!holds(vma)) return {};
  const auto index = static_cast<uint32_t>(vma.offset / kOffsetsPerIndex);
  const Record& record = records_[index];
  if (vma.range.begin - record.pages.begin != vma.offset - offset_of(index)) return {};
  return {record.id, record.pages};
}

bool Arena::may_hold(os::Range range) const {
  return relocated_ || std::any_of(records_.begin(), records_.begin() + used_, [&](auto& record) {
           return record.id != 0 && !(record.pages & range).empty();
         });
}

}  // namespace hv::memory
