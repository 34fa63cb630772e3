// Keeps heap blocks from the allocator for a while, if the program frees them inside an MR.
//
// Nobody can own a held block's bytes, so a WR that names them is surely wrong, and the device's
// write cannot corrupt the heap before the finding is out. A registration cache, whose MR outlives
// many blocks, only ever names blocks that are allocated.
#pragma once

#include "check/free_log.hpp"
#include "check/stacks.hpp"
#include "mr/quarantine.hpp"
#include "os/spin_lock.hpp"

namespace hv::check {

// There is one in a process, and it is never destroyed, since any thread may be inside free().
// `lock_` guards it, and is the last of all locks.
class HeapQuarantine final : public mr::Quarantine {
 public:
  // With `reuses`, an allocation of a held block's size gets the block back, as it likely would
  // without the checker. Devices are opened one at a time, and so is this called.
  static HeapQuarantine& get(bool reuses);

  // Blocks are taken in only while there is a log, which is while a device is open.
  void attach(FreeLog& log);
  void detach(const FreeLog& log);
  // The program has shown that it owns these bytes, so their earlier frees no longer count.
  void forget(os::Range bytes);

  Verdict hold(os::Range block) override;
  void note_unmapping(os::Range block) override;
  void* take_excess() override;
  void* take_for_reuse(size_t size) override;

 private:
  explicit HeapQuarantine(bool reuses) : reuses_(reuses) {}

  bool add(os::Range block, FreeLog::Fate fate, std::string_view stack);
  void* release(uint64_t serial);

  const bool reuses_;
  // Apart from the reporter's, whose table the many callers of free() would fill.
  Stacks stacks_;
  os::SpinLock lock_;
  FreeLog* log_ = nullptr;
  // By serial number, and empty unless held. Peers can write to the log, so the pointers that go to
  // free() come from here.
  std::array<os::Range, FreeLog::kEntries> blocks_{};
  uint64_t oldest_ = 0;  // No lower serial number is held.
  uint64_t next_ = 0;
  os::Relaxed<uint64_t> held_bytes_;  // Also read without the lock.
};

}  // namespace hv::check
