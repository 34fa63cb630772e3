// The shim's view of the checker's quarantine (check/heap_quarantine.hpp), which keeps freed heap
// blocks from the allocator while MRs cover them.
#pragma once

#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

// Thread-safe. The caller is inside os::InLibrary, and holds no lock of the library's.
class Quarantine {
 public:
  enum class Verdict {
    kHeld,        // The quarantine has the block now.
    kDeclined,    // The caller frees the block.
    kFreedTwice,  // The quarantine had the block already, and has given it up.
  };

  // The program is freeing a block that overlaps an MR.
  virtual Verdict hold(os::Range block) = 0;
  // The same for a block that the allocator is about to unmap, and that is therefore not held.
  virtual void note_unmapping(os::Range block) = 0;

  // These two give up a block, which the caller frees. They return null if there is none.
  // The oldest block, while the quarantine is over its budget.
  virtual void* take_excess() = 0;
  // A recent block that suits an allocation of `size` bytes.
  virtual void* take_for_reuse(size_t size) = 0;

 protected:
  ~Quarantine() = default;
};

// Null without --check. Once set, the object is never destroyed. Release and acquire publish its
// construction.
inline constinit std::atomic<Quarantine*> the_quarantine;

inline Quarantine* quarantine() { return the_quarantine.load(std::memory_order_acquire); }

}  // namespace hv::mr
