// Registered memory: its keys, which of its pages are moved, and whether payloads may be carried.
#pragma once

#include <functional>
#include <map>
#include <optional>

#include "memory/arena.hpp"
#include "os/newer_verbs.hpp"
#include "os/number_pool.hpp"
#include "os/random.hpp"

namespace hv::memory {

constexpr uint32_t kRemoteAccess = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE |
                                   IBV_ACCESS_REMOTE_ATOMIC | newer::kAccessFlushGlobal |
                                   newer::kAccessFlushPersistent;

struct Registration {
  os::Range range;
  uint64_t iova;
  uint32_t pd;
  uint32_t access;
};

// Which regions' pages are moved. Only a moved page can be told from one that has replaced it.
enum class Moving { kNone, kForPeers, kAll };

// All of a process's regions. The caller holds the control mutex, here and for Region.
class Regions {
 public:
  // `scatter(cq)` puts the payloads that a CQ's entries carry into their buffers.
  Regions(pid_t thread, int segment_fd, KeyTable& keys, SpanTable& spans, Moving moving,
          std::function<void(uint32_t)> scatter, Arena::Interlude interlude);

  // Of the key table, which windows share.
  os::NumberPool& indexes() { return indexes_; }

  // Refuses what a Region would.
  void check(const Registration& wanted) { (void)survey(wanted); }
  // Lets direct writes into the region with this key go ahead.
  void stop_carrying(uint32_t lkey);

 private:
  friend class Region;

  // What a range offers for peers to map: pages to move, or a span that is there already.
  struct Survey {
    os::Range movable;
    uint64_t span = 0;
    size_t span_bytes = 0;
  };

  [[nodiscard]] Survey survey(const Registration& wanted);
  void stop_carrying(KeyEntry& entry);

  KeyTable& keys_;
  Moving moving_;
  std::function<void(uint32_t)> scatter_;
  os::Maps maps_;
  os::NumberPool indexes_{"max_mr", 0, kMaxRegions - 1};
  os::RandomStock tags_;
  Coverage coverage_;
  // Regions that may carry, by their end. They overlap no other region.
  std::map<uintptr_t, std::pair<os::Range, KeyEntry*>> carriers_;
  Arena arena_;
};

class Region {
 public:
  Region(Regions& regions, const Registration& wanted);
  // Revoke it first, and wait for the visits that had begun.
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  void revoke();
  // Keeps the keys, and makes them valid again, also if it fails. Revoke it first, and wait.
  void change(const Registration& wanted);

  [[nodiscard]] const Registration& registration() const { return registration_; }
  [[nodiscard]] uint32_t lkey() const { return lkey_; }
  [[nodiscard]] uint32_t rkey() const { return rkey_; }

 private:
  void cover(const Registration& wanted, const Regions::Survey& found);
  void publish();
  void end_carrying();
  void uncover(os::Range range);

  Regions& regions_;
  Registration registration_;
  os::PooledNumber index_;
  KeyEntry& entry_;
  uint32_t lkey_ = 0;
  uint32_t rkey_ = 0;
};

}  // namespace hv::memory
