// The requester's side of mapped memory: our mappings of what one peer exports.
#pragma once

#include "mr/exports.hpp"
#include "os/atomic.hpp"

namespace hv::mr {

// Some pages of a peer, mapped here for reading and, if the peer may write them, for writing.
struct Import {
  // Our address of the peer's bytes, or null unless all are mapped.
  [[nodiscard]] std::byte* find(uint64_t address, size_t length) const {
    const uint64_t start = address - pages.begin;
    return start < pages.size() && length <= pages.size() - start ? first + start : nullptr;
  }

  os::Range pages;  // In the peer.
  std::byte* first = nullptr;
  bool writable = false;
  // An access has met a page that its file no longer has. Look after each access: if this is set,
  // the access may have had no effect, and the import must not be used again.
  os::Relaxed<bool> broken;
};

// Thread-safe.
class Imports {
 public:
  // `process` is the peer, or one of its threads, by its id in our namespace.
  Imports(pid_t /*process*/, const ExportTable&) {}

  // Maps the export on first use. Null if it cannot be mapped, which is remembered. The caller's
  // hazard pointer shows a key whose MR has this id, and the result is valid while that MR is.
  const Import* find(uint64_t /*id*/) { return nullptr; }
  // Unmaps what the peer has withdrawn.
  void sweep() {}
};

}  // namespace hv::mr
