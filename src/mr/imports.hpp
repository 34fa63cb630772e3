// The requester's side of mapped memory: our mappings of what one peer exports.
#pragma once

#include <mutex>

#include "mr/bus_guard.hpp"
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

  // For an import with `may_fault`: true if this thread would survive an access.
  [[nodiscard]] bool is_safe() const { return !broken && BusGuard::covers_this_thread(); }

  // Calls `access`, which must have no local with a destructor. False if the access has met a page
  // that the file cannot give. Its last bytes have then not landed, so the caller may try another
  // way.
  template <class Access>
  bool reach(Access access) const {
    if (!may_fault) return access(), true;
    const auto ours = reinterpret_cast<uintptr_t>(first);
    if (BusGuard::run({ours, ours + pages.size()}, access)) return true;
    return broken = true, false;
  }

  os::Range pages;  // The pages' addresses in the peer.
  std::byte* first = nullptr;
  bool writable = false;
  // An access may raise SIGBUS, so a thread that blocks that signal must not make one.
  bool may_fault = false;
  mutable os::Relaxed<bool> broken;  // An access has faulted, so no later one is tried.
};

// Our mappings of one peer's exports, by export id. Thread-safe: `mutex_` guards it.
class Imports {
 public:
  // `process` is the peer, or one of its threads, by its id in our namespace.
  Imports(pid_t process, const ExportTable& table);
  ~Imports();

  // Maps the export on first use. Null if the export cannot be mapped, which is remembered, or if
  // an access may fault and this thread would not survive that. The caller's hazard pointer shows a
  // key whose MR has this export id, and the result is valid while that MR is.
  const Import* find(uint64_t id) noexcept;
  // Unmaps what the peer has withdrawn.
  void sweep(const std::function<void()>& before_unmapping = nullptr);

 private:
  class Mapped;
  struct Known {
    uint64_t id = 0;
    std::unique_ptr<Mapped> mapped;  // Null if the export cannot be mapped.
  };

  pid_t process_;
  const ExportTable& table_;
  std::mutex mutex_;
  std::map<uint32_t, Known> known_;  // By the index of the export's entry.
};

}  // namespace hv::mr
