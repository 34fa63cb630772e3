// What the program does to memory that is registered. Pages are not pinned, so the shim reports
// each call that unmaps, protects or frees some, and the MR's cautions (mr/keys.hpp) turn the data
// path away from plain accesses before the call goes ahead.
//
// Events come from inside allocators and signal handlers. So they take their memory from a pool,
// and their one lock is held with signals blocked, and never while another is taken.
#pragma once

#include <forward_list>
#include <functional>
#include <mutex>
#include <optional>

#include "mr/keys.hpp"
#include "mr/range_index.hpp"
#include "mr/range_set.hpp"
#include "os/in_library.hpp"
#include "os/thread.hpp"

namespace hv::mr::events {

// Whether every such call of the program's reaches the shim's wrappers; otherwise some may. Set
// before the device is opened.
inline constinit os::Relaxed<bool> hears_mappings;
inline constinit os::Relaxed<bool> hears_heap;

// Changes before each call that may map or protect pages, wherever they are.
inline constinit std::atomic<uint32_t> mapping_calls;

class Watch;

// The watched MRs of the whole process. A forked child finds zeros here, which is to say none.
struct Watched {
  using Index = RangeIndex<Watch, kMaxRegions>;

  os::Relaxed<uint32_t> freed;  // How many are only in `all`.
  Index all;
  Index unfreed;  // Those in which the program has freed nothing yet.
};

// Null until the device is first opened. Never unmapped, as wrappers read it with no lock, and
// relaxed since it points to zeros.
inline constinit os::Relaxed<Watched*> watched;

// These four are the wrappers' filter. They take no lock.
inline bool any() { return watched && !static_cast<Watched*>(watched)->all.empty(); }
inline bool any_freed() { return watched && static_cast<Watched*>(watched)->freed != 0; }
inline bool touch(os::Range range) {
  return watched && static_cast<Watched*>(watched)->all.may_overlap(range);
}
inline bool touch_unfreed(os::Range range) {
  return watched && static_cast<Watched*>(watched)->unfreed.may_overlap(range);
}

// Guards the indexes, the pool and every Watch.
class Lock {
 public:
  Lock();

 private:
  os::NoSignals no_signals_;
  os::InLibrary in_library_;
  std::lock_guard<std::mutex> held_;
};

// One device's end of the events.
class Listener {
 public:
  // `quiesce` is Regions::Host's.
  explicit Listener(std::function<void(uint32_t lkey)> quiesce);

  // Returns once no event is inside `quiesce`. No MR is left.
  void await_events() const;

 private:
  friend class Affected;

  std::function<void(uint32_t)> quiesce_;
  std::atomic<uint32_t> callers_{0};
};

// What has happened to one MR's memory. While it exists it alone sets the MR's cautions.
class Watch {
 public:
  // The entry has its cautions so far. Plain accesses need the protection `needed`.
  Watch(Listener& listener, KeyEntry& entry, uint32_t lkey, os::Range bytes, int needed,
        bool shared);
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

 private:
  friend class Affected;
  friend class Change;
  friend class Inspection;
  friend void before_free(os::Range block);

  void publish();

  Listener& listener_;
  KeyEntry& entry_;
  const uint32_t lkey_;
  const os::Range bytes_;
  const int needed_;
  const bool shared_;    // Some of its mappings are.
  uint32_t cautions_;    // All but kIrregular.
  uint64_t serial_ = 0;  // Tells it from later users of its slot.
  uint32_t slot_ = 0;
  uint32_t unfreed_slot_ = 0;  // 0 once it is freed.

  RangeSet holes_;
  RangeSet protected_;
  bool keyed_ = false;  // It has had a protection key, which mprotect does not take away.

  uint32_t changes_ = 0;  // Those under way.
  os::Range changing_;    // Their hull.
  uint32_t calls_ = 0;    // Those of them that are past their grace period.
  os::Range settled_;     // Irregular bytes to which no request still has plain access.
  uint32_t version_ = 0;  // Counts calls of publish().
};

// The MRs that one event concerns. Any may be deregistered while the lock is not held.
class Affected {
 public:
  Affected();

  // The caller holds the lock for these three, and clears the list in the end.
  void add(const Watch& watch);
  template <class Callback>
  void for_each(Callback callback) const {
    for (const Item& item : items_) {
      if (Watch* watch = find(item)) callback(*watch);
    }
  }
  void clear() { items_.clear(); }

  [[nodiscard]] bool empty() const { return items_.empty(); }
  // Waits out a grace period for each of them that `wanted` picks. The caller holds no lock.
  template <class Wanted>
  void quiesce(Wanted wanted) const;

 private:
  struct Item {
    uint32_t slot;
    uint64_t serial;
  };
  static Watch* find(const Item& item);

  std::pmr::forward_list<Item> items_;
};

// Surrounds a call that may unmap or protect some of `pages`. Their MRs are irregular from before
// the call, and accesses wait until its outcome is known, so a call that changes nothing fails no
// request. It keeps errno. Inside os::InLibrary it records the outcome, but waits for nobody.
class Change {
 public:
  enum class Kind {
    kUnmap,
    // The allocator has unmapped the pages already, unseen. Only freed MRs can have had them.
    kUnmapFreed,
    kProtect,
  };

  Change(Kind kind, os::Range pages, int protection = PROT_NONE);
  ~Change();
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;

  // The outcomes. `part` lies within the pages.
  void unmapped(os::Range part) const;
  void may_have_unmapped() const;
  // A call that fails may have changed some of the pages.
  void protection_set(bool succeeded, bool keyed) const;

 private:
  [[nodiscard]] bool concerns(const Watch& watch) const;
  // Whether a plain access might fail after the call, where it works now.
  [[nodiscard]] bool endangers(const Watch& watch) const;
  template <class Callback>
  void record(Callback callback) const;

  const Kind kind_;
  const os::Range pages_;
  const int protection_;
  const bool may_wait_ = !os::InLibrary::now();
  os::InLibrary in_library_;
  Affected affected_;
  // A handler that waited for a grace period would wait for accesses that wait for this call.
  std::optional<os::NoSignals> no_signals_;
};

// For a block that stays in the allocator, which may hand it out again or unmap it unseen. Its MRs
// become kMayVanish, and their payloads are placed. The caller holds no lock of ours.
void before_free(os::Range block);

// Has the calling thread's end count as a free of its stack, which libc may then unmap unseen.
void watch_own_stack();

// What has become of some irregular bytes. It stays true while this object lives.
class Inspection {
 public:
  Inspection(const KeyEntry& region, os::Range bytes);

  bool unmapped = true;
  bool is_protected = false;
  bool maybe_shared = false;

 private:
  std::optional<Lock> lock_;
};

}  // namespace hv::mr::events
