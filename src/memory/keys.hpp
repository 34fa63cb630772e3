// The tables through which a key leads to bytes. They are in the segment, and peers read them.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>

#include "os/atomic.hpp"
#include "os/fault.hpp"

namespace hv::memory {

constexpr uint32_t kMaxRegions = 1 << 20;
constexpr uint32_t kMaxSpans = 1 << 12;

// Whether small messages into a region travel in completion entries. A region starts unused or
// direct, and only moves down this list. It also names the one CQ whose entries may carry them.
enum class Carrier : uint32_t {
  kUnused,
  kCarrying,
  kDraining,  // A writer waits for the owner to scatter what was carried.
  kDirect,
};
constexpr uint32_t carrier_word(Carrier state, uint32_t cq) {
  return cq << 2 | static_cast<uint32_t>(state);
}
constexpr Carrier carrier_state(uint32_t word) { return static_cast<Carrier>(word % 4); }
constexpr uint32_t carrier_cq(uint32_t word) { return word >> 2; }

struct alignas(64) KeyEntry {
  // Beside the IBV_ACCESS_ flags. Deregistration clears it first, and the keys last.
  static constexpr uint32_t kLive = 1U << 31;

  // Relaxed: for one who has resolved the key.
  [[nodiscard]] bool on_demand() const {
    return access.load(std::memory_order_relaxed) & IBV_ACCESS_ON_DEMAND;
  }

  std::atomic<uint32_t> access;
  std::atomic<uint32_t> carrier;
  os::Relaxed<uint32_t> lkey;
  os::Relaxed<uint32_t> rkey;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint32_t> qpn;  // The one QP that a type 2 window serves, or 0.
  os::Relaxed<uint64_t> iova;
  os::Relaxed<uint64_t> address;
  os::Relaxed<uint64_t> length;
  os::Relaxed<uint64_t> span;  // Its id, or 0.
  // A memory window has an entry too, with no lkey.
  os::Relaxed<uint32_t> region;  // The lkey of what it was last bound to.
  os::Relaxed<uint8_t> window;   // Its ibv_mw_type, or 0.
};
static_assert(sizeof(KeyEntry) == 64);

// Pages that were moved onto the segment. An id is a serial number times kMaxSpans, plus the index.
struct Span {
  os::Relaxed<uint64_t> address;
  os::Relaxed<uint64_t> length;
  os::Relaxed<uint64_t> offset;
};
using SpanTable = std::array<Span, kMaxSpans>;

// Where some registered bytes are in their owner.
struct Extent {
  uint64_t address;
  uint64_t span;
  KeyEntry* entry;
};

// What a request wants of a region.
struct Use {
  bool remote;
  uint32_t pd;
  uint32_t access;
  uint32_t qpn = 0;  // Where a remote one arrives.
};

// A key is a scrambled 24-bit index and an 8-bit tag.
struct KeyTable {
  static constexpr uint32_t kIndexMask = (1 << 24) - 1;

  [[nodiscard]] uint32_t key(uint32_t index, uint8_t tag) const {
    return (index * factor + addend) << 8 | tag;
  }

  // The entry that `wanted` would be in. Looking at one that was never used would allocate it.
  KeyEntry* find(uint32_t wanted) {
    const uint32_t index = (((wanted >> 8) - addend) * inverse) & kIndexMask;
    return index < std::min<uint32_t>(used, kMaxRegions) ? &entries[index] : nullptr;
  }

  // The one test of keys, local and remote. `use.access` includes kLive, but for the owner's
  // scattering of what was accepted before a deregistration began.
  Fault resolve(uint32_t wanted, Use use, uint64_t iova, uint64_t length, Extent& extent) {
    const char* name = use.remote ? "rkey" : "lkey";
    KeyEntry* entry = find(wanted);
    // Pairs with the stores in Region: a revoker sees the caller's visit, or we see it revoked.
    const uint32_t access = entry ? entry->access.load(std::memory_order_seq_cst) : 0;
    if (!entry || wanted == 0 || (use.remote ? entry->rkey : entry->lkey) != wanted ||
        (use.access & ~access & KeyEntry::kLive)) [[unlikely]] {
      return {Reason::kUnknownKey, name, wanted};
    }
    if (entry->pd != use.pd) [[unlikely]]
      return {Reason::kOtherPd, name, entry->pd, use.pd};
    if (const uint32_t only = entry->qpn; only != 0 && only != use.qpn) [[unlikely]]
      return {Reason::kOtherQp, name, only, use.qpn};
    if (use.access & ~access) [[unlikely]]
      return {Reason::kRegionAccess, name, use.access & ~KeyEntry::kLive,
              access & ~KeyEntry::kLive};
    const uint64_t size = entry->length;
    const uint64_t start = iova - entry->iova;
    if (start > size || length > size - start) [[unlikely]]
      return {Reason::kOutOfRange, name, start + length, size};
    extent = {entry->address + start, entry->span, entry};
    return {};
  }

  alignas(os::kApart) os::Relaxed<uint32_t> factor;
  os::Relaxed<uint32_t> inverse;
  os::Relaxed<uint32_t> addend;
  os::Relaxed<uint32_t> used;
  alignas(os::kApart) std::array<KeyEntry, kMaxRegions> entries;
};

// True if a small message for `cq` may be carried instead of written.
inline bool may_carry(KeyEntry& entry, uint32_t cq) {
  const uint32_t carrying = carrier_word(Carrier::kCarrying, cq);
  // Relaxed: the word guards no other data here.
  uint32_t word = entry.carrier.load(std::memory_order_relaxed);
  if (word == carrier_word(Carrier::kUnused, 0)) [[unlikely]] {
    if (entry.carrier.compare_exchange_strong(word, carrying)) return true;
  }
  return word == carrying;
}

// A carried payload must never overwrite a later message, so the first direct write into a region
// that carries waits until its owner has scattered them all. From then on nothing is carried.
// On false, ask the owner to do so, each time: whoever asked before may have died or stopped first.
inline bool may_write(KeyEntry& entry) {
  // Acquire pairs with the release in Regions::stop_carrying(): the scattering is over.
  uint32_t word = entry.carrier.load(std::memory_order_acquire);
  if (carrier_state(word) == Carrier::kDirect) [[likely]]
    return true;
  if (carrier_state(word) == Carrier::kUnused &&
      entry.carrier.compare_exchange_strong(word, carrier_word(Carrier::kDirect, 0))) {
    return true;
  }
  if (carrier_state(word) == Carrier::kCarrying) {
    entry.carrier.compare_exchange_strong(word, carrier_word(Carrier::kDraining, carrier_cq(word)));
  }
  return carrier_state(word) == Carrier::kDirect;
}

}  // namespace hv::memory
