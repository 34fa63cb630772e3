// The owner's side of mapped memory: which of its MRs lie in memory that is shareable already, and
// how a peer can map the same pages. Nothing is ever moved.
#pragma once

#include <bitset>
#include <functional>
#include <map>
#include <memory>
#include <tuple>

#include "mr/backing.hpp"
#include "mr/shareable.hpp"
#include "os/atomic.hpp"
#include "os/maps.hpp"

namespace hv::mr {

// Consecutive pages of one file or System V segment, at consecutive addresses of the owner.
struct ExportEntry {
  static constexpr int32_t kSystemV = -1;

  // 0 in a free entry. While it is not, the other fields do not change.
  std::atomic<uint64_t> id;
  os::Relaxed<uint64_t> begin;
  os::Relaxed<uint64_t> end;
  os::Relaxed<uint64_t> offset;  // Of `begin`, in the file.
  os::Relaxed<uint64_t> device;
  os::Relaxed<uint64_t> inode;  // Or the System V id.
  os::Relaxed<int32_t> fd;      // The owner's, or kSystemV.
  os::Relaxed<uint8_t> writable;
};

// All exports of one process. The table is in its segment, where peers read it with no lock. It
// starts as zeros.
struct ExportTable {
  static constexpr uint32_t kSize = 1024;

  // An id is its entry's index plus a multiple of kSize that is never used again.
  static uint32_t index_of(uint64_t id) { return id % kSize; }

  std::array<ExportEntry, kSize> entries;
};

// Lists the files and System V segments under this process's MRs in the ExportTable. MRs in one
// mapping share an export. The control mutex guards it.
class Exports {
  class Export;

 public:
  // One MR's use of an export. It ends after the MR's grace period.
  class Use {
   public:
    // For KeyEntry::export_id. 0 if peers cannot map the MR.
    [[nodiscard]] uint64_t id() const;
    // False if we know that no process can truncate the file under the MR.
    [[nodiscard]] bool may_shrink() const { return may_shrink_; }

   private:
    friend class Exports;

    shareable::Pin pin_;
    std::shared_ptr<Export> export_;
    bool may_shrink_ = true;
  };

  // `withdrawn` tells peers to call Imports::sweep().
  Exports(ExportTable& table, std::function<void()> withdrawn)
      : table_(table), withdrawn_(std::move(withdrawn)) {}
  // Every Use must have ended.
  ~Exports();
  Exports(const Exports&) = delete;
  Exports& operator=(const Exports&) = delete;

  // Exports the pages of an MR whose range begins in the shared mapping `first`, which is given
  // whole.
  Use add(os::Range range, const os::Vma& first);
  // As add(), for an MR that peers must not map.
  static Use withhold(os::Range range, const os::Vma& first);

 private:
  // The device and inode that a mapping shows.
  using FileId = std::pair<dev_t, ino_t>;
  // A file, the address that its first byte would have, and whether the pages are writable.
  using Placement = std::tuple<FileId, uint64_t, bool>;
  using Placements = std::multimap<Placement, std::weak_ptr<Export>>;

  static Placement placement_of(const os::Vma& vma);
  [[nodiscard]] std::shared_ptr<Export> find(os::Range range, const os::Vma& vma) const;
  std::shared_ptr<Export> create(const os::Vma& vma, const std::shared_ptr<const Backing>& backing);
  std::shared_ptr<const Backing> backing_of(const os::Vma& vma);

  ExportTable& table_;
  std::function<void()> withdrawn_;
  std::bitset<ExportTable::kSize> taken_;
  uint64_t created_ = 0;
  Placements exports_;
  std::map<FileId, std::weak_ptr<const Backing>> files_;
  // The latest export of our shareable allocations outlives its MRs, since it keeps no memory
  // alive. A program that registers a buffer for each message then makes its peers map only once.
  std::shared_ptr<Export> arena_;
};

}  // namespace hv::mr
