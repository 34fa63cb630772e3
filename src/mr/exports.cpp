#include "mr/exports.hpp"

#include <sys/resource.h>

namespace hv::mr {
namespace {

// Descriptors are the program's first. We take a sixteenth at most, and none of the last eighth.
bool may_keep_descriptor(int fd, size_t kept) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 && kept < limit.rlim_cur / 16 &&
         static_cast<rlim_t>(fd) < limit.rlim_cur - limit.rlim_cur / 8;
}

// Joins to `first` the mappings that continue it in the same file, as madvise or mlock leave them,
// until they cover `range`.
std::optional<os::Vma> extend_over(os::Range range, const os::Vma& first) {
  if (range.end <= first.range.end) return first;
  os::Vma joined = first;
  os::Maps maps;
  while (joined.range.end < range.end) {
    const std::optional<os::Vma> next = maps.next(joined.range.end);
    if (!next || next->range.begin != joined.range.end || !next->shared ||
        next->device != first.device || next->inode != first.inode ||
        next->offset != first.offset + joined.range.size()) {
      return std::nullopt;
    }
    joined.range.end = next->range.end;
    joined.protection &= next->protection;
  }
  return joined;
}

}  // namespace

// Owns one entry of the ExportTable, for as long as an MR uses it. The control mutex guards it.
class Exports::Export {
 public:
  Export(Exports& owner, uint32_t index, const os::Vma& mapped, std::shared_ptr<const Backing> file)
      : id(++owner.created_ * ExportTable::kSize + index),
        vma(mapped),
        backing(std::move(file)),
        listed(owner.exports_.emplace(placement_of(vma), std::weak_ptr<Export>())),
        owner_(owner) {
    owner.taken_.set(index);
    ExportEntry& entry = owner.table_.entries[index];
    entry.begin = vma.range.begin;
    entry.end = vma.range.end;
    entry.offset = vma.offset;
    entry.device = backing->system_v ? vma.device : backing->device;
    entry.inode = vma.inode;
    entry.fd = backing->system_v ? ExportEntry::kSystemV : backing->file.get();
    entry.writable = (vma.protection & PROT_WRITE) != 0;
    // Release: publishes the other fields. Pairs with the load in Imports::find().
    entry.id.store(id, std::memory_order_release);
  }

  ~Export() {
    const uint32_t index = ExportTable::index_of(id);
    // Release: the grace periods of its MRs end before a peer unmaps. Pairs with Imports::sweep().
    owner_.table_.entries[index].id.store(0, std::memory_order_release);
    owner_.taken_.reset(index);
    owner_.exports_.erase(listed);
    if (!backing->system_v && backing.use_count() == 1)
      owner_.files_.erase({vma.device, vma.inode});
    if (owner_.withdrawn_) owner_.withdrawn_();
  }

  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;

  const uint64_t id;
  const os::Vma vma;
  const std::shared_ptr<const Backing> backing;
  const Placements::iterator listed;

 private:
  Exports& owner_;
};

uint64_t Exports::Use::id() const { return export_ ? export_->id : 0; }

// The links are gone by now, and peers unmap everything when they see that, so they need no
// message.
Exports::~Exports() { withdrawn_ = nullptr; }

Exports::Use Exports::withhold(os::Range range, const os::Vma& first) {
  Use use;
  use.pin_ = shareable::Pin(range);
  use.may_shrink_ = !shareable::is_arena(first) || range.end > first.range.end;
  return use;
}

Exports::Use Exports::add(os::Range range, const os::Vma& first) {
  Use use = withhold(range, first);
  const std::optional<os::Vma> whole = extend_over(range, first);
  if (!whole) return use;
  use.export_ = find(range, *whole);
  const std::shared_ptr<const Backing> backing =
      use.export_ ? use.export_->backing : backing_of(first);
  if (!use.export_ && backing->reachable()) {
    use.export_ = create(*whole, backing);
    if (shareable::is_arena(first)) arena_ = use.export_;
  }
  use.may_shrink_ &= whole->offset + (range.end - whole->range.begin) > backing->least_size;
  return use;
}

Exports::Placement Exports::placement_of(const os::Vma& vma) {
  return {
      {vma.device, vma.inode}, vma.range.begin - vma.offset, (vma.protection & PROT_WRITE) != 0};
}

std::shared_ptr<Exports::Export> Exports::find(os::Range range, const os::Vma& vma) const {
  for (auto [at, end] = exports_.equal_range(placement_of(vma)); at != end; ++at) {
    std::shared_ptr<Export> known = at->second.lock();
    if ((known->vma.range & range) == range) return known;
  }
  return nullptr;
}

std::shared_ptr<const Backing> Exports::backing_of(const os::Vma& vma) {
  // A System V id may equal the inode number of a memfd, on the same device.
  const auto known = files_.find({vma.device, vma.inode});
  if (known != files_.end() && !is_system_v(vma)) return known->second.lock();
  Backing found = find_backing(vma);
  if (found.file && !may_keep_descriptor(found.file.get(), files_.size())) found.file = {};
  return std::make_shared<Backing>(std::move(found));
}

std::shared_ptr<Exports::Export> Exports::create(const os::Vma& vma,
                                                 const std::shared_ptr<const Backing>& backing) {
  if (taken_.all()) return nullptr;
  uint32_t index = 0;
  while (taken_[index]) ++index;
  auto made = std::make_shared<Export>(*this, index, vma, backing);
  made->listed->second = made;
  if (!backing->system_v) files_[{vma.device, vma.inode}] = backing;
  return made;
}

}  // namespace hv::mr
