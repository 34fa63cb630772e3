// Keeps a requester alive when a page of an import cannot be had, because the file was truncated or
// its file system is full. The kernel then raises SIGBUS.
#pragma once

#include "os/atomic.hpp"
#include "os/mapping.hpp"

namespace hv::mr {

// While it lives, a SIGBUS in `pages` sets `broken` and puts anonymous memory in their place, where
// the access goes on. All of them are replaced, so that no later access has an effect either, and a
// caller that finds `broken` set may try another way.
//
// The first guard installs the handler, which passes every other SIGBUS on.
class BusGuard {
 public:
  BusGuard(os::Range pages, os::Relaxed<bool>& broken);
  ~BusGuard();
  BusGuard(const BusGuard&) = delete;
  BusGuard& operator=(const BusGuard&) = delete;

  // False if the calling thread blocks SIGBUS. A fault then ends the process, whatever the handler.
  static bool covers_this_thread();

 private:
  class List;

  os::Range pages_;
  os::Relaxed<bool>& broken_;
  BusGuard* next_ = nullptr;
};

}  // namespace hv::mr
