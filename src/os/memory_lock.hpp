// mlockall for a process that has the device open. Our mappings are huge and sparse, and locking
// them would fill them.
#pragma once

#include <mutex>

#include "os/mapping.hpp"

namespace hv::os {

// Access to the list of the mappings that mlockall leaves out. It holds that list's mutex, so no
// mlockall runs while it lives.
class SparseMappings {
 public:
  SparseMappings();

  void add(Range range);
  void remove(Range range);

 private:
  std::lock_guard<std::mutex> held_;
};

// Does what `mlockall(flags)` would, to all other mappings.
int lock_all_but_ours(int flags, int (*mlockall)(int));

// True if the calling thread has CAP_IPC_LOCK in the initial user namespace, which is the only one
// where the kernel looks for it.
bool is_exempt_from_memlock_limit();

}  // namespace hv::os
