// Simulated power loss: which of the peers' writes to files are not yet durable.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "check/dice.hpp"
#include "mr/own_memory.hpp"
#include "os/maps.hpp"

namespace hv::check {

// Keeps the former bytes of each write that a peer makes to a mapped file, until a sync covers it.
// Thread-safe: `mutex_` guards all of it.
class UndoLog {
 public:
  // A range of offsets in one file.
  struct Part {
    static Part of(const os::Vma& vma) {
      return {vma.device, vma.inode, {vma.offset, vma.offset + vma.range.size()}};
    }
    [[nodiscard]] bool overlaps(const Part& other) const {
      return device == other.device && inode == other.inode && !(offsets & other.offsets).empty();
    }

    dev_t device;
    ino_t inode;
    os::Range offsets;
  };

  // Tracks an MR that peers may write to. Only its shared file mappings can lose data.
  void add_region(uint32_t key, os::Range range);
  void remove_region(uint32_t key);

  // Saves the bytes that a peer's write is about to change. False if none is in a tracked file.
  bool record(mr::OwnMemory& memory, os::Range bytes);
  // A sync covers only the writes from before it began. So call recorded() before the sync, and
  // pass the result to synced() after it.
  uint64_t recorded();
  void synced(const Part& part, uint64_t before);

  // Undoes a random half of the writes, and kills the process. Returns only if no MR is tracked.
  void lose_power(mr::OwnMemory& memory, Dice dice);

 private:
  // One page's part of a write, since pages reach storage independently.
  struct Write {
    uint64_t number;
    uintptr_t address;
    Part part;
    std::vector<std::byte> bytes;  // From before the write.
  };

  [[nodiscard]] const os::Vma* mapping_at(uintptr_t address) const;

  std::mutex mutex_;
  std::multimap<uint32_t, os::Vma> mappings_;  // By their region's key.
  std::list<Write> writes_;
  uint64_t recorded_ = 0;
};

}  // namespace hv::check
