#include "memory/regions.hpp"

#include <sys/auxv.h>

#include "memory/invisible.hpp"
#include "os/valgrind.hpp"

namespace hv::memory {
namespace {

// Peers may reach such a region's bytes, if only through a window.
constexpr uint32_t kExposed = kRemoteAccess | IBV_ACCESS_MW_BIND;

// A stack is never moved: its thread cannot wait on a guard while a signal frame is pushed, and a
// forked child would run on its parent's.
bool may_be_stack(const os::Vma& vma) {
  constexpr size_t kLargestGuard = 1 << 20;
  if (vma.range.contains(reinterpret_cast<uintptr_t>(__builtin_frame_address(0))) ||
      vma.range.contains(getauxval(AT_RANDOM))) {  // Those bytes lie on the main thread's stack.
    return true;
  }
  const std::optional<os::Vma> below = os::Maps().next(vma.range.begin - 1);
  return !below || (below->range.end == vma.range.begin && below->anonymous() &&
                    below->protection == PROT_NONE && below->range.size() <= kLargestGuard);
}

// Newton's iteration doubles the correct bits each time, and an odd number starts with three.
uint32_t inverse_of(uint32_t odd) {
  uint32_t inverse = odd;
  for (int i = 0; i < 4; ++i) inverse *= 2 - odd * inverse;
  return inverse;
}

}  // namespace

Regions::Regions(pid_t thread, int segment_fd, KeyTable& keys, SpanTable& spans, Moving moving,
                 std::function<void(uint32_t)> scatter, Arena::Interlude interlude)
    : keys_(keys),
      moving_(moving != Moving::kNone && shim_in_place() ? moving : Moving::kNone),
      scatter_(std::move(scatter)),
      maps_(thread),
      arena_(segment_fd, spans, std::move(interlude)) {
  const uint64_t bits = os::random_bits();
  keys.factor = static_cast<uint32_t>(bits) | 1;
  keys.inverse = inverse_of(keys.factor);
  keys.addend = static_cast<uint32_t>(bits >> 32);
}

Regions::Survey Regions::survey(const Registration& wanted) {
  const int needed = wanted.access & IBV_ACCESS_LOCAL_WRITE ? PROT_WRITE : PROT_READ;
  // Such a region stands for whatever is at its addresses when a request comes.
  const bool on_demand = wanted.access & IBV_ACCESS_ON_DEMAND;
  if (on_demand && !(wanted.access & newer::kAccessFlushPersistent)) return {};
  // No peer touches a region that is only a source of sends.
  const bool reached =
      !on_demand &&
      (moving_ == Moving::kAll ||
       (moving_ == Moving::kForPeers && (wanted.access & (IBV_ACCESS_LOCAL_WRITE | kExposed))));
  Survey found;
  maps_.rewind();
  os::Range run;  // Neighbouring mappings that can be moved.
  for (uintptr_t at = wanted.range.begin; at < wanted.range.end;) {
    const std::optional<os::Vma> vma = maps_.next(at);
    if (!vma || vma->range.begin > at) refuse(EFAULT, {Reason::kUnmapped, "addr", at});
    if (!(vma->protection & needed)) {
      refuse(EFAULT, {Reason::kRegionAccess, "page protection",
                      static_cast<uint64_t>(vma->protection), static_cast<uint64_t>(needed)});
    }
    if ((wanted.access & newer::kAccessFlushPersistent) && !os::maps_named_file(*vma)) {
      refuse(EINVAL,
             {Reason::kBadValue, "persistent flushes of memory that is no shared file mapping"});
    }
    const os::Range part = vma->range & wanted.range;
    at = part.end;
    os::valgrind::count_as_written(part.data(), part.size());
    if (!reached) continue;
    if (const auto [id, pages] = arena_.span_at(*vma); id != 0) {
      // The program may have put other pages over the rest of the span.
      const os::Range shared = pages & wanted.range;
      if ((shared & part) == shared && shared.size() > found.span_bytes) {
        found.span = id;
        found.span_bytes = shared.size();
      }
    } else if (vma->anonymous() && vma->protection == (PROT_READ | PROT_WRITE) &&
               !part.whole_pages().empty() && !may_be_stack(*vma)) {
      run = {run.end == part.begin ? run.begin : part.begin, part.end};
      const os::Range free = coverage_.longest_free_pages(run);
      if (free.size() > found.movable.size()) found.movable = free;
    }
  }
  return found;
}

void Regions::stop_carrying(uint32_t lkey) {
  KeyEntry* entry = keys_.find(lkey);
  if (entry && entry->lkey == lkey) stop_carrying(*entry);
}

void Regions::stop_carrying(KeyEntry& entry) {
  uint32_t word = entry.carrier.load(std::memory_order_relaxed);
  while (carrier_state(word) < Carrier::kDraining &&
         !entry.carrier.compare_exchange_weak(word,
                                              carrier_word(Carrier::kDraining, carrier_cq(word)))) {
  }
  // Also when it is direct already: a requester may have been stopped with a payload in hand.
  if (carrier_cq(word) != 0) scatter_(carrier_cq(word));
  // Pairs with the acquire in may_write().
  entry.carrier.store(carrier_word(Carrier::kDirect, carrier_cq(word)), std::memory_order_release);
}

Region::Region(Regions& regions, const Registration& wanted)
    : regions_(regions),
      registration_(wanted),
      index_(regions.indexes_),
      entry_(regions.keys_.entries[index_]) {
  const Regions::Survey found = regions.survey(wanted);
  // Tags are never zero, so that no key is; and they differ, so that a mix-up shows.
  const uint16_t bits = regions.tags_.take();
  const auto local_tag = static_cast<uint8_t>(1 + bits % 127);
  lkey_ = regions.keys_.key(index_, local_tag);
  rkey_ = regions.keys_.key(index_, static_cast<uint8_t>(128 + (bits >> 8) % 128));
  cover(wanted, found);
  entry_.lkey = lkey_;
  entry_.rkey = rkey_;
  regions.keys_.used = std::max<uint32_t>(regions.keys_.used, index_ + 1);
  publish();
}

void Region::cover(const Registration& wanted, const Regions::Survey& found) {
  const os::Range range = wanted.range;
  // Through this region the bytes of another could be read or written before they are scattered.
  auto& carriers = regions_.carriers_;
  for (auto other = carriers.upper_bound(range.begin);
       other != carriers.end() && !(other->second.first & range).empty();) {
    regions_.stop_carrying(*other->second.second);
    other = carriers.erase(other);
  }
  const bool carries = !range.empty() && !(wanted.access & (kExposed | IBV_ACCESS_ON_DEMAND)) &&
                       !regions_.coverage_.touches(range);
  decltype(Regions::carriers_) added;
  if (carries) added.emplace(range.end, std::pair(range, &entry_));
  regions_.coverage_.add(range);
  carriers.merge(added);

  const uint64_t moved =
      found.movable.size() > found.span_bytes ? regions_.arena_.move_in(found.movable) : 0;
  registration_ = wanted;
  entry_.span = moved != 0 ? moved : found.span;
  entry_.pd = wanted.pd;
  entry_.iova = wanted.iova;
  entry_.address = range.begin;
  entry_.length = range.size();
  entry_.carrier.store(carrier_word(carries ? Carrier::kUnused : Carrier::kDirect, 0),
                       std::memory_order_relaxed);
}

void Region::publish() {
  // Publishes the other fields. Pairs with the load in KeyTable::resolve().
  entry_.access.store(registration_.access | KeyEntry::kLive, std::memory_order_release);
}

void Region::change(const Registration& wanted) {
  const os::Range before = registration_.range;
  end_carrying();
  try {
    // Pages that are in both ranges stay where they are.
    cover(wanted, regions_.survey(wanted));
  } catch (const std::exception&) {
    publish();
    throw;
  }
  publish();
  uncover(before);
}

void Region::revoke() {
  // Pairs with the load in KeyTable::resolve(): that sees this, or the caller sees its visit.
  entry_.access.store(registration_.access, std::memory_order_seq_cst);
}

void Region::end_carrying() {
  regions_.stop_carrying(entry_);
  const auto carrier = regions_.carriers_.find(registration_.range.end);
  if (carrier != regions_.carriers_.end() && carrier->second.second == &entry_) {
    regions_.carriers_.erase(carrier);
  }
}

void Region::uncover(os::Range range) {
  regions_.coverage_.remove(range);
  regions_.arena_.release(range, regions_.coverage_);
}

Region::~Region() {
  end_carrying();
  entry_.lkey = 0;
  entry_.rkey = 0;
  uncover(registration_.range);
}

}  // namespace hv::memory
