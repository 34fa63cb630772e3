#include "mr/regions.hpp"

#include "mr/backing.hpp"
#include "os/valgrind.hpp"

namespace hv::mr {
namespace {

// The inverse modulo 2^32. Newton's iteration doubles the correct bits each time, and an odd number
// starts with three.
uint32_t inverse_of(uint32_t odd) {
  uint32_t inverse = odd;
  for (int i = 0; i < 4; ++i) inverse *= 2 - odd * inverse;
  return inverse;
}

// Without /proc, as in a chroot, we learn only what access the pages allow. They then count as a
// shared file's pages, which get the most cautions.
std::optional<os::Vma> assumed_mapping(os::Range bytes, int needed) {
  if (!os::is_mapped(bytes.pages())) return std::nullopt;
  const bool allowed = os::fault_in(bytes, needed == PROT_WRITE);
  return os::Vma{.range = bytes.pages(), .protection = allowed ? needed : 0, .shared = true};
}

}  // namespace

Regions::Regions(Host& host, pid_t thread, KeyTable& keys, ExportTable& exports, MemoryMode mode,
                 bool same_keys)
    : memory(thread),
      keys_(keys),
      mode_(mode),
      same_keys_(same_keys),
      maps_(getpid(), thread),
      exports_(exports, [&host] { host.withdrawn(); }),
      listener_([&host](uint32_t lkey) { host.quiesce(lkey); }) {
  const uint64_t bits = os::random_bits();
  keys.factor = static_cast<uint32_t>(bits) | 1;
  keys.inverse = inverse_of(keys.factor);
  keys.addend = static_cast<uint32_t>(bits >> 32);
}

std::optional<os::Vma> Regions::next_mapping(os::Range bytes, int needed) {
  if (!maps_) return assumed_mapping(bytes, needed);
  if (maps_.method() == os::Maps::Method::kQuery || !events::hears_mappings)
    return maps_.next(bytes.begin);
  std::optional<os::Vma> vma = recent_.find(bytes);
  if (!vma && (vma = maps_.next(bytes.begin))) recent_.add(*vma);
  return vma;
}

Regions::Survey Regions::survey(const Registration& wanted) {
  const int needed = wanted.access & IBV_ACCESS_LOCAL_WRITE ? PROT_WRITE : PROT_READ;
  // An on-demand MR stands for whatever is at its addresses when a request comes.
  const bool on_demand = wanted.access & IBV_ACCESS_ON_DEMAND;
  Survey found{.cautions = on_demand || !events::hears_mappings ? KeyEntry::kMayVanish : 0};
  found.cautions |= common_cautions_;
  // An on-demand MR's bytes cannot be marked as initialized beforehand, so OwnMemory marks each
  // write.
  if (on_demand && os::valgrind::runs_memcheck()) found.cautions |= KeyEntry::kOwnerOnly;
  if (on_demand && !(wanted.access & newer::kAccessFlushPersistent)) return found;
  const std::lock_guard held(surveying_);
  maps_.rewind();
  for (uintptr_t at = wanted.range.begin; at < wanted.range.end;) {
    const std::optional<os::Vma> vma = next_mapping({at, wanted.range.end}, needed);
    if (!vma || vma->range.begin > at) refuse(EFAULT, {Reason::kUnmapped, "addr", at});
    if (!(vma->protection & needed)) {
      refuse(EFAULT, {Reason::kPageProtection, needed == PROT_WRITE ? "write" : "read", at,
                      static_cast<uint64_t>(vma->protection)});
    }
    if ((wanted.access & newer::kAccessFlushPersistent) && !os::maps_named_file(*vma)) {
      refuse(EINVAL,
             {Reason::kBadValue, "persistent flushes of memory that is no shared file mapping"});
    }
    const os::Range part = vma->range & wanted.range;
    at = part.end;
    os::valgrind::count_as_written(part.data(), part.size());
    found.any_shared |= vma->shared;
    if (!vma->shared && !events::hears_heap) found.cautions |= KeyEntry::kMayVanish;
    if (vma->shared) found.cautions |= KeyEntry::kMayShrink;
    if (!vma->shared && may_be_truncated(*vma)) found.cautions |= KeyEntry::kMayVanish;
    if (vma->shared && part.begin == wanted.range.begin && !on_demand) found.shared = vma;
  }
  return found;
}

Region::Region(Regions& regions, const Registration& wanted, const Regions::Survey& found)
    : regions_(regions),
      registration_(wanted),
      index_(regions.indexes_),
      entry_(regions.keys_.entries[index_]) {
  // Tags are never zero, so that no key is; and they differ, so that a mix-up shows.
  const uint16_t bits = regions.tags_.take();
  const auto local_tag = static_cast<uint8_t>(1 + bits % 127);
  lkey_ = regions.keys_.key(index_, local_tag);
  rkey_ = regions.keys_.key(index_, static_cast<uint8_t>(128 + (bits >> 8) % 128));
  if (regions.same_keys_) lkey_ = rkey_;
  cover(wanted, found);
  entry_.lkey = lkey_;
  entry_.rkey = rkey_;
  regions.keys_.used = std::max<uint32_t>(regions.keys_.used, index_ + 1);
  publish();
}

void Region::cover(const Registration& wanted, const Regions::Survey& found) {
  const os::Range range = wanted.range;
  export_ = !found.shared                         ? Exports::Use()
            : regions_.mode_ == MemoryMode::kCopy ? Exports::withhold(range, *found.shared)
                                                  : regions_.exports_.add(range, *found.shared);
  watch_.reset();
  registration_ = wanted;
  entry_.export_id = export_.id();
  entry_.pd = wanted.pd;
  entry_.iova = wanted.iova;
  entry_.address = range.begin;
  entry_.length = range.size();
  // Relaxed: publish() follows.
  entry_.cautions.store(found.cautions & ~(export_.may_shrink() ? 0 : KeyEntry::kMayShrink),
                        std::memory_order_relaxed);
  entry_.payload_cq.store(0, std::memory_order_relaxed);
  if (range.empty() || (wanted.access & IBV_ACCESS_ON_DEMAND)) return;
  const int protection = PROT_READ | (wanted.access & IBV_ACCESS_LOCAL_WRITE ? PROT_WRITE : 0);
  watch_.emplace(regions_.listener_, entry_, lkey_, range, protection, found.any_shared);
}

void Region::publish() {
  // Release: publishes the entry's other fields. Pairs with the load in KeyTable::resolve().
  entry_.access.store(registration_.access | KeyEntry::kLive, std::memory_order_release);
}

void Region::change(const Registration& wanted) {
  try {
    cover(wanted, regions_.survey(wanted));
  } catch (const std::exception&) {
    publish();
    throw;
  }
  publish();
}

void Region::revoke() {
  // Seq_cst: a requester sees the MR revoked, or the caller's grace period sees its hazard pointer.
  // Pairs with the load in KeyTable::resolve().
  entry_.access.store(registration_.access, std::memory_order_seq_cst);
}

Region::~Region() {
  entry_.lkey = 0;
  entry_.rkey = 0;
}

}  // namespace hv::mr
