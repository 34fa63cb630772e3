// The tables through which a key leads to bytes. They are in the segment, and peers read them.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>

#include "base/fault.hpp"
#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

constexpr uint32_t kMaxRegions = 1 << 20;

// An MR or a memory window.
struct alignas(128) KeyEntry {
  // Beside the IBV_ACCESS_ flags. Deregistration clears it first, and the keys last.
  static constexpr uint32_t kLive = 1U << 31;

  // An MR's `cautions`. Pages are not pinned, so they say why a plain access might raise a signal.
  // Its pages may go with no word to us: it is on demand, or the program has freed some of it.
  static constexpr uint32_t kMayVanish = 1;
  // It maps a file, which another process can truncate.
  static constexpr uint32_t kMayShrink = 2;
  // Some pages in `irregular` are unmapped or protected. Only the owner knows which, and how.
  static constexpr uint32_t kIrregular = 4;
  // Only the owner may touch its bytes, so that a sanitizer in the owner can check each access.
  static constexpr uint32_t kOwnerOnly = 8;

  // Relaxed: for one who has resolved the key.
  [[nodiscard]] bool on_demand() const {
    return access.load(std::memory_order_relaxed) & IBV_ACCESS_ON_DEMAND;
  }

  // Those that apply to some of the MR's bytes.
  [[nodiscard]] uint32_t cautions_for(os::Range bytes) const {
    // Pairs with the owner's seq_cst store, which follows `irregular` and precedes a grace period:
    // we see the caution, or the owner sees the caller's hazard pointer.
    const uint32_t all = cautions.load(std::memory_order_seq_cst);
    if (!(all & kIrregular)) [[likely]]
      return all;
    return (bytes & os::Range{irregular_begin, irregular_end}).empty() ? all & ~kIrregular : all;
  }

  // Pairs as the load in cautions_for() does.
  [[nodiscard]] bool has_cautions() const { return cautions.load(std::memory_order_seq_cst) != 0; }

  // For a sender that has resolved the lkey: true if it may leave a payload for these bytes in a
  // CQE of that CQ. Its hazard pointer orders the mark before the owner's look at it.
  bool accepts_payload(os::Range bytes, uint32_t cq) {
    // Pairs with Revocation::place_payloads(), as cautions do with their grace period.
    if (cautions_for(bytes) != 0 || stragglers.load(std::memory_order_seq_cst) != 0) return false;
    uint32_t marked = payload_cq.load(std::memory_order_relaxed);
    while (marked != cq && marked != kManyCqs &&
           !payload_cq.compare_exchange_weak(marked, marked == 0 ? cq : kManyCqs)) {
    }
    return true;
  }

  std::atomic<uint32_t> access;
  os::Relaxed<uint32_t> lkey;  // 0 for a window.
  os::Relaxed<uint32_t> rkey;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint64_t> iova;
  os::Relaxed<uint64_t> address;
  os::Relaxed<uint64_t> length;

  // A window's.
  os::Relaxed<uint32_t> qpn;     // The one QP that a type 2 window serves, or 0.
  os::Relaxed<uint32_t> region;  // The lkey of what it was last bound to.
  os::Relaxed<uint8_t> window;   // Its ibv_mw_type, or 0.

  // An MR's.
  std::atomic<uint32_t> cautions;
  os::Relaxed<uint64_t> export_id;  // By which peers map it (mr/imports.hpp), or 0.
  os::Relaxed<uint64_t> irregular_begin;
  os::Relaxed<uint64_t> irregular_end;
  // The handle of the CQ whose CQEs may hold payloads for it; 0 for none, or kManyCqs.
  static constexpr uint32_t kManyCqs = UINT32_MAX;
  std::atomic<uint32_t> payload_cq;
  // How many grace periods have left stragglers (shm/hazard.hpp) that may yet publish a payload for
  // this entry. It outlasts the MR.
  std::atomic<uint32_t> stragglers;
};
static_assert(sizeof(KeyEntry) == 128);

// Where some registered bytes are in their owner.
struct Extent {
  [[nodiscard]] os::Range bytes(size_t length) const { return {address, address + length}; }
  // In the owner only.
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(address); }
  // Bytes of no known MR get the most careful access.
  [[nodiscard]] uint32_t cautions(size_t length) const {
    return region ? region->cautions_for(bytes(length)) : KeyEntry::kMayVanish;
  }

  uint64_t address;
  KeyEntry* region;  // The MR, also for bytes that were named through a window.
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
    // Pairs with the stores in Region: a revoker sees the caller's hazard, or we see it revoked.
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
    extent = {entry->address + start, entry->window ? find(entry->region) : entry};
    if (!extent.region) [[unlikely]]
      return {Reason::kUnknownKey, name, wanted};
    return {};
  }

  alignas(os::kCacheLinePair) os::Relaxed<uint32_t> factor;
  os::Relaxed<uint32_t> inverse;
  os::Relaxed<uint32_t> addend;
  os::Relaxed<uint32_t> used;
  alignas(os::kCacheLinePair) std::array<KeyEntry, kMaxRegions> entries;
};

}  // namespace hv::mr
