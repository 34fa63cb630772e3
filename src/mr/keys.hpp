// The key table, which translates an lkey or rkey into registered bytes. It is in the segment,
// where peers read it.
#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <atomic>

#include "base/fault.hpp"
#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

constexpr uint32_t kMaxRegions = 1 << 20;

// One MR or memory window. Its owner changes it under the control mutex, or the `binding` lock for
// a bind. Readers take no lock: a hazard pointer (shm/hazard.hpp) keeps it from being reused.
struct alignas(128) KeyEntry {
  // A bit of `access`, beside the IBV_ACCESS_ flags. Deregistration clears this bit first, and the
  // keys last.
  static constexpr uint32_t kLive = 1U << 31;

  // The bits of an MR's `cautions`. Pages are not pinned, so a plain load or store could raise a
  // signal, and each bit gives a reason to make none.
  // The pages may be unmapped without our knowledge: the MR is on demand, or the program has freed
  // some of it.
  static constexpr uint32_t kMayVanish = 1;
  // The MR maps a file, which another process can truncate.
  static constexpr uint32_t kMayShrink = 2;
  // Some pages between `irregular_begin` and `irregular_end` are unmapped or protected. Only the
  // owner knows which, and how.
  static constexpr uint32_t kIrregular = 4;
  // Only the owner may touch the MR's bytes, so that a sanitizer in the owner can check each
  // access.
  static constexpr uint32_t kOwnerOnly = 8;

  // Relaxed: KeyTable::resolve() has ordered the entry for the caller.
  [[nodiscard]] bool on_demand() const {
    return access.load(std::memory_order_relaxed) & IBV_ACCESS_ON_DEMAND;
  }

  // The cautions that apply to `bytes`, which lie in the MR.
  [[nodiscard]] uint32_t cautions_for(os::Range bytes) const {
    // Seq_cst: the irregular range is valid, and either we see a new caution or the owner's grace
    // period sees the caller's hazard pointer. Pairs with the store in Watch::publish().
    const uint32_t all = cautions.load(std::memory_order_seq_cst);
    if (!(all & kIrregular)) [[likely]]
      return all;
    return (bytes & os::Range{irregular_begin, irregular_end}).empty() ? all & ~kIrregular : all;
  }

  // Seq_cst: as in cautions_for().
  [[nodiscard]] bool has_cautions() const { return cautions.load(std::memory_order_seq_cst) != 0; }

  // True if a sender that has resolved the lkey may leave the payload for `bytes` in a CQE of the
  // CQ `cq`. It records that CQ in `payload_cq`, and the sender's hazard pointer orders the record
  // before the owner reads it.
  bool accepts_payload(os::Range bytes, uint32_t cq) {
    // Seq_cst: we see a new count of stragglers, or the owner sees our hazard pointer. Pairs with
    // Revocation::place_payloads().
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

  // These three fields are for a window.
  os::Relaxed<uint32_t> qpn;     // The one QP that a type 2 window serves, or 0.
  os::Relaxed<uint32_t> region;  // The lkey of the MR to which it was last bound.
  os::Relaxed<uint8_t> window;   // Its ibv_mw_type, or 0.

  // The remaining fields are for an MR.
  std::atomic<uint32_t> cautions;
  os::Relaxed<uint64_t> export_id;  // By which peers map the MR (mr/imports.hpp), or 0.
  os::Relaxed<uint64_t> irregular_begin;
  os::Relaxed<uint64_t> irregular_end;
  // The handle of the CQ whose CQEs may hold payloads for this MR; 0 for none, or kManyCqs.
  static constexpr uint32_t kManyCqs = UINT32_MAX;
  std::atomic<uint32_t> payload_cq;
  // How many grace periods have left stragglers (shm/hazard.hpp) that may yet publish a payload for
  // this entry. The count outlasts the MR.
  std::atomic<uint32_t> stragglers;
};
static_assert(sizeof(KeyEntry) == 128);

// The start of some registered bytes, as an address in the process that owns them.
struct Extent {
  [[nodiscard]] os::Range bytes(size_t length) const { return {address, address + length}; }
  // Only the owner may follow this pointer.
  [[nodiscard]] std::byte* data() const { return reinterpret_cast<std::byte*>(address); }
  // Bytes of no known MR get the most careful access.
  [[nodiscard]] uint32_t cautions(size_t length) const {
    return region ? region->cautions_for(bytes(length)) : KeyEntry::kMayVanish;
  }

  uint64_t address;
  KeyEntry* region;  // The MR, also for bytes that were named through a window.
};

// What a request needs of the MR or window that its key names.
struct Use {
  bool remote;
  uint32_t pd;
  uint32_t access;
  uint32_t qpn = 0;  // The QP at which a remote request arrives.
};

// All MRs and windows of one process. A key is a scrambled 24-bit index into the table, and an
// 8-bit tag. The control mutex guards changes, and readers take no lock.
struct KeyTable {
  static constexpr uint32_t kIndexMask = (1 << 24) - 1;

  [[nodiscard]] uint32_t key(uint32_t index, uint8_t tag) const {
    return (index * factor + addend) << 8 | tag;
  }

  // The entry that the key `wanted` names, live or not. Null for an entry that was never used,
  // since reading that would allocate its page.
  KeyEntry* find(uint32_t wanted) {
    const uint32_t index = (((wanted >> 8) - addend) * inverse) & kIndexMask;
    return index < std::min<uint32_t>(used, kMaxRegions) ? &entries[index] : nullptr;
  }

  // Checks an lkey or rkey, and translates `iova`. Every path uses this one test. `use.access`
  // includes kLive, except when the owner places a payload that was accepted before a
  // deregistration began.
  Fault resolve(uint32_t wanted, Use use, uint64_t iova, uint64_t length, Extent& extent) {
    const char* name = use.remote ? "rkey" : "lkey";
    KeyEntry* entry = find(wanted);
    // Seq_cst: the entry's other fields are valid, and either we see a revocation or the revoker
    // sees the caller's hazard pointer. Pairs with Region::publish() and Region::revoke().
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
