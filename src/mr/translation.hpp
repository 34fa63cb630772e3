// A translation cache of one entry: what a key meant when it was last resolved. It is valid until
// the epoch of the key's owner advances.
#pragma once

#include "mr/keys.hpp"

namespace hv::mr {

// A plain value. The lock of the queue that caches it guards it.
struct Translation {
  // `resolved` is a key that KeyTable::resolve() has just accepted.
  static Translation of(KeyTable& keys, uint32_t resolved) {
    const KeyEntry* entry = keys.find(resolved);
    if (!entry) return {};
    const uint64_t first = entry->iova;
    // Relaxed: resolve() has ordered the entry's fields.
    return {resolved, entry->access.load(std::memory_order_relaxed), first, entry->length,
            entry->address - first};
  }

  [[nodiscard]] bool covers(uint32_t wanted, uint64_t at, uint32_t size) const {
    uint64_t end = 0;
    return wanted == key && !__builtin_add_overflow(at - iova, size, &end) && end <= length;
  }
  [[nodiscard]] uint64_t address(uint64_t at) const { return at + offset; }
  // Only the owner may follow this pointer.
  [[nodiscard]] std::byte* data(uint64_t at) const {
    return reinterpret_cast<std::byte*>(at + offset);
  }

  uint32_t key = 0;
  uint32_t access = 0;
  uint64_t iova = 0;
  uint64_t length = 0;
  uint64_t offset = 0;  // From an iova to the owner's address.
};

}  // namespace hv::mr
