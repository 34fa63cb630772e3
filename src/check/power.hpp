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

// Thread-safe.
class UndoLog {
 public:
  // Bytes of a file.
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

  // For regions that peers may write to. Only their shared file mappings count.
  void add_region(uint32_t key, os::Range range);
  void remove_region(uint32_t key);

  // Before a write. False if it touches no file.
  bool record(mr::OwnMemory& memory, os::Range bytes);
  // A sync covers the writes that were recorded before it began.
  uint64_t recorded();
  void synced(const Part& part, uint64_t before);

  // Undoes some of the writes, and kills the process. Returns only if it has no such region.
  void lose_power(mr::OwnMemory& memory, Dice dice);

 private:
  // Never more than one page's part of a write.
  struct Write {
    uint64_t number;
    uintptr_t address;
    Part part;
    std::vector<std::byte> bytes;  // As they were.
  };

  [[nodiscard]] const os::Vma* mapping_at(uintptr_t address) const;

  std::mutex mutex_;
  std::multimap<uint32_t, os::Vma> mappings_;  // By their region's key.
  std::list<Write> writes_;
  uint64_t recorded_ = 0;
};

}  // namespace hv::check
