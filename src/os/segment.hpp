// The memfd that a process shares with its peers. It holds tables and queues, which refer to each
// other by 32-bit offsets.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "os/fd.hpp"
#include "os/mapping.hpp"

namespace hv::os {

constexpr const char* kSegmentName = "hostverbs";
// How far 32-bit offsets reach.
constexpr uint64_t kControlArea = uint64_t{1} << 32;
// No array in the segment is longer, even by a damaged index. The mapping extends this far past
// the last offset, which is what bounds every offset read from shared memory.
constexpr size_t kLongestArray = size_t{256} << 20;
constexpr uint64_t kSegmentSize = kControlArea + kLongestArray;

// Turns offsets into pointers, in our segment or a peer's. It owns nothing.
class SegmentView {
 public:
  explicit SegmentView(const Mapping& mapping) : base_(mapping.data()) {}

  template <class T>
  [[nodiscard]] T* at(uint32_t offset) const {
    return reinterpret_cast<T*>(base_ + (offset & ~uint32_t{alignof(T) - 1}));
  }

  [[nodiscard]] uint32_t offset_of(const void* part) const {
    return static_cast<uint32_t>(static_cast<const std::byte*>(part) - base_);
  }

 private:
  std::byte* base_;
};

// Maps a segment, after checking that `fd` is one.
Mapping map_segment(int fd);

// This process's own segment, and the allocator of its blocks. The control mutex guards it.
class Segment {
 public:
  // An allocation in the segment: zeroed, and aligned to kCacheLinePair at least.
  class Block {
   public:
    Block(Segment& segment, size_t size);
    Block(Block&& other) noexcept;
    Block& operator=(Block&& other) noexcept;
    ~Block();

    [[nodiscard]] uint32_t offset() const { return offset_; }
    template <class T>
    [[nodiscard]] T* as() const {
      return segment_->view().at<T>(offset_);
    }

   private:
    Segment* segment_;
    size_t size_;
    uint32_t offset_ = 0;
  };

  // Keeps the block at an offset from being used for anything else, although its Block may go.
  using Pin = std::shared_ptr<void>;
  Pin pin(uint32_t offset);

  // The first `reserved` bytes are the caller's.
  explicit Segment(size_t reserved);

  [[nodiscard]] int fd() const { return fd_.get(); }
  // True if the program has closed that descriptor.
  [[nodiscard]] bool lost() const { return fd_.lost(); }
  [[nodiscard]] SegmentView view() const { return SegmentView(mapping_); }

 private:
  struct SizeClass {
    std::vector<uint32_t> free;
    size_t made = 0;
  };

  struct Pinned {
    unsigned pins = 0;
    size_t released_size = 0;  // Once its Block has gone.
  };

  uint32_t allocate(size_t size);
  void release(uint32_t offset, size_t size);

  Fd fd_;
  Mapping mapping_;
  uint64_t unused_;
  std::map<size_t, SizeClass> classes_;
  std::map<uint32_t, Pinned> pinned_;
};

}  // namespace hv::os
