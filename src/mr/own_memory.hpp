// Reaches this process's registered bytes as an adapter reaches pinned pages: whatever the program
// has done to their mappings, an access never raises a signal.
#pragma once

#include "mr/copy.hpp"
#include "mr/keys.hpp"

namespace hv::mr {

// Takes the page faults that an access to our own `bytes` would. False if it would get a signal.
bool fault_in(os::Range bytes, bool write);

// Thread-safe. The caller's hazard pointer keeps an extent's MR registered. Results are errno
// values.
class OwnMemory {
 public:
  // `thread` is one of ours that outlives this object.
  explicit OwnMemory(pid_t thread) : thread_(thread) {}

  // The last bytes land last.
  int write(const Extent& to, const std::byte* from, size_t length);
  int read(const Extent& from, std::byte* to, size_t length);
  int apply(const Extent& word, const Atomic& atomic, uint64_t& before);

 private:
  pid_t thread_;
};

}  // namespace hv::mr
