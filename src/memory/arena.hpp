// The part of the segment that holds moved pages, and the record of which pages those are.
#pragma once

#include <array>
#include <functional>

#include "memory/coverage.hpp"
#include "memory/keys.hpp"
#include "os/maps.hpp"

namespace hv::memory {

// There is one at a time. The caller holds the control mutex.
class Arena {
 public:
  // Called between the parts of a long move, when all memory may be touched.
  using Interlude = std::function<void()>;

  Arena(int segment_fd, SpanTable& spans, Interlude interlude);
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Moves `pages`, which are private and in no region. Returns the span's id, or 0.
  uint64_t move_in(os::Range pages);
  // Moves back the pages that `range` touches and `regions` no longer do.
  void release(os::Range range, const Coverage& regions) noexcept;

  struct Found {
    uint64_t id = 0;
    os::Range pages;
  };
  // The span of which `vma` is a part, still at the address where it was moved.
  [[nodiscard]] Found span_at(const os::Vma& vma) const;

  // The rest is for invisible.cpp, under a Reader.

  // Keeps the arena, if there is one, as it is. Readers may nest.
  class Reader {
   public:
    Reader();
    ~Reader();
    Reader(const Reader&) = delete;
    Reader& operator=(const Reader&) = delete;

    // Null unless some pages are moved now.
    [[nodiscard]] const Arena* arena() const;
  };

  // True once this process or an ancestor has moved a page.
  static bool ever_used();
  // For a forked child, in place of the end of the Reader that it inherited.
  static void forget_parent();

  [[nodiscard]] int fd() const { return fd_; }
  // True if `vma` maps moved pages, wherever it is.
  [[nodiscard]] bool holds(const os::Vma& vma) const;
  [[nodiscard]] bool may_hold(os::Range range) const;
  // From now on moved pages may be at any address.
  void note_relocation() const { relocated_ = true; }

 private:
  // The owner's copy of a Span.
  struct Record {
    uint64_t id;  // 0 while free.
    os::Range pages;
    uint32_t spent;         // How many strides of its offsets private mappings still refer to.
    bool mapped_privately;  // The present stride will be such a one.
  };

  [[nodiscard]] uint64_t offset_of(uint32_t index) const;
  void pause() const;
  void restore(uint32_t index, const os::Vma& vma);
  void free_span(uint32_t index, os::Maps& maps);

  int fd_;
  dev_t device_ = 0;
  ino_t inode_ = 0;
  SpanTable& spans_;
  Interlude interlude_;
  std::array<Record, kMaxSpans> records_{};
  uint32_t used_ = 1;  // Index 0 stands for no span, and its offsets hold the queues.
  uint32_t live_ = 0;
  uint64_t serial_ = 0;
  mutable os::Relaxed<bool> relocated_;
};

}  // namespace hv::memory
