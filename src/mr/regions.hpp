// Memory regions: their keys, and what peers need to know of their pages.
#pragma once

#include <functional>

#include "base/newer_verbs.hpp"
#include "base/number_pool.hpp"
#include "base/settings.hpp"
#include "mr/exports.hpp"
#include "mr/keys.hpp"
#include "mr/memory_events.hpp"
#include "mr/own_memory.hpp"
#include "mr/recent_mappings.hpp"
#include "os/random.hpp"

namespace hv::mr {

constexpr uint32_t kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                   IBV_ACCESS_REMOTE_ATOMIC | newer::kAccessFlushGlobal |
                                   newer::kAccessFlushPersistent;

// The arguments of ibv_reg_mr. `pd` is the number of the PD.
struct Registration {
  os::Range range;
  uint64_t iova;
  uint32_t pd;
  uint32_t access;
};

// What all of a process's MRs share. The control mutex guards it, except where a member says
// otherwise.
class Regions {
 public:
  // What MRs need of the device.
  class Host {
   public:
    // Call this after a change to an MR's cautions. It returns once every request that missed the
    // change has ended, and every payload for the MR is placed. The MR may have been deregistered.
    // The caller holds no lock of ours.
    virtual void quiesce(uint32_t lkey) = 0;
    // Tells peers that an export has been withdrawn. The caller holds the control mutex.
    virtual void withdrawn() = 0;

   protected:
    ~Host() = default;
  };

  // `thread` is a thread of this process that outlives this object.
  Regions(Host& host, pid_t thread, KeyTable& keys, ExportTable& exports, MemoryMode mode,
          bool same_keys);

  // The free indexes of the key table, from which windows take theirs too.
  NumberPool& indexes() { return indexes_; }

  // Gives every MR the caution kOwnerOnly, and lets peers map none. Call it before the first MR.
  void keep_peers_out() {
    mode_ = MemoryMode::kCopy;
    common_cautions_ = KeyEntry::kOwnerOnly;
  }

  // What a range's mappings mean for its MR.
  struct Survey {
    uint32_t cautions = 0;
    bool any_shared = false;
    std::optional<os::Vma> shared;  // The first mapping, if it is MAP_SHARED.
  };

  // Looks at the range's mappings, and refuses a range that cannot be registered. It needs no
  // control mutex, as it may take long: old kernels list every mapping, and without /proc each page
  // is faulted in.
  Survey survey(const Registration& wanted);

  // Returns once no memory event is inside the host. Call it when the last MR has gone, with no
  // lock, before the host is taken apart.
  void await_events() const { listener_.await_events(); }

  OwnMemory memory;  // Thread-safe.

 private:
  friend class Region;

  // The first mapping that ends after the start of `bytes`. `needed` is the protection to look for.
  std::optional<os::Vma> next_mapping(os::Range bytes, int needed);

  KeyTable& keys_;
  MemoryMode mode_;
  bool same_keys_;  // Profile::same_keys.
  uint32_t common_cautions_ = 0;
  std::mutex surveying_;  // Guards `maps_` and `recent_`.
  os::Maps maps_;
  RecentMappings recent_;
  NumberPool indexes_{"max_mr", 0, kMaxRegions - 1};
  os::RandomStock tags_;
  Exports exports_;
  events::Listener listener_;
};

// One MR: it owns an entry of the key table, the export by which peers map it, and the watch on its
// pages. The control mutex guards it.
class Region {
 public:
  Region(Regions& regions, const Registration& wanted, const Regions::Survey& found);
  // Call revoke() first, and wait for a grace period.
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  void revoke();
  // Registers other bytes or rights under the same keys. The keys are valid afterwards, also if it
  // throws. Call revoke() first, and wait for a grace period.
  void change(const Registration& wanted);

  [[nodiscard]] const Registration& registration() const { return registration_; }
  [[nodiscard]] uint32_t lkey() const { return lkey_; }
  [[nodiscard]] uint32_t rkey() const { return rkey_; }

 private:
  void cover(const Registration& wanted, const Regions::Survey& found);
  void publish();

  Regions& regions_;
  Registration registration_;
  PooledNumber index_;
  KeyEntry& entry_;
  Exports::Use export_;
  std::optional<events::Watch> watch_;
  uint32_t lkey_ = 0;
  uint32_t rkey_ = 0;
};

}  // namespace hv::mr
