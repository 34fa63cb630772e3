// Memory events: the program's calls that unmap, protect or free registered memory. Pages are not
// pinned, so the shim reports each such call. The MR's cautions (mr/keys.hpp) then stop the data
// path's plain accesses before the call goes ahead.
//
// Events come from inside allocators and signal handlers. So this code takes its memory from a
// pool, and holds its one lock, events::Lock, with signals blocked and without taking another.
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

// Whether all of the program's mapping calls, and all its heap calls, reach the shim's wrappers. If
// not, some calls still may. Both are set before the device is opened.
inline constinit os::Relaxed<bool> hears_mappings;
inline constinit os::Relaxed<bool> hears_heap;

// Counts the calls that may map or protect any pages, so that RecentMappings can tell when it is
// stale.
inline constinit std::atomic<uint32_t> mapping_calls;

class Watch;

// The indexes of the whole process's watched MRs. events::Lock guards changes. A forked child finds
// zeros here, which are empty indexes.
struct Watched {
  using Index = RangeIndex<Watch, kMaxRegions>;

  os::Relaxed<uint32_t> freed;  // How many MRs are in `all` and not in `unfreed`.
  Index all;
  Index unfreed;  // The MRs in which the program has freed nothing yet.
};

// Null until the device is first opened. The indexes are never unmapped, as wrappers read them with
// no lock. Relaxed is enough, since they start as zeros.
inline constinit os::Relaxed<Watched*> watched;

// The wrappers ask these four whether a call can concern an MR. They take no lock.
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

// Connects memory events to one open device, which has to wait out grace periods for them.
// Thread-safe.
class Listener {
 public:
  // `quiesce` does what Regions::Host::quiesce() does.
  explicit Listener(std::function<void(uint32_t lkey)> quiesce);

  // Returns once no event is inside `quiesce`. Call it when the last MR has gone.
  void await_events() const;

 private:
  friend class Affected;

  std::function<void(uint32_t)> quiesce_;
  std::atomic<uint32_t> callers_{0};
};

// What has happened to one MR's memory. While a Watch exists, it alone sets the MR's cautions.
// events::Lock guards it.
class Watch {
 public:
  // `entry` has the cautions that the registration found. Plain accesses need the protection
  // `needed`.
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
  const bool shared_;    // Some of the MR's mappings are MAP_SHARED.
  uint32_t cautions_;    // All but kIrregular.
  uint64_t serial_ = 0;  // Tells this Watch from later users of its slot.
  uint32_t slot_ = 0;
  uint32_t unfreed_slot_ = 0;  // 0 once the program has freed some of the MR.

  RangeSet holes_;
  RangeSet protected_;
  bool keyed_ = false;  // Some pages have had a protection key, which mprotect does not take away.

  uint32_t changes_ = 0;  // How many Changes of this MR are under way.
  os::Range changing_;    // The hull of the bytes that those Changes endanger.
  uint32_t calls_ = 0;    // How many of those Changes are past their grace period.
  os::Range settled_;     // Irregular bytes to which no request still has plain access.
  uint32_t version_ = 0;  // Counts calls of publish().
};

// The MRs that one event concerns. It belongs to the thread of that event. Any of the MRs may be
// deregistered while events::Lock is not held.
class Affected {
 public:
  Affected();

  // The caller holds events::Lock for these three functions, and clears the list before destroying
  // it.
  void add(const Watch& watch);
  template <class Callback>
  void for_each(Callback callback) const {
    for (const Item& item : items_) {
      if (Watch* watch = find(item)) callback(*watch);
    }
  }
  void clear() { items_.clear(); }

  [[nodiscard]] bool empty() const { return items_.empty(); }
  // Waits out a grace period for each listed MR that `wanted` picks. The caller holds no lock.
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

// Surrounds a call that may unmap or protect some of `pages`, on the calling thread's stack. The
// MRs on those pages are kIrregular from before the call. Accesses to them wait until the outcome
// is known, so a call that changes nothing fails no request. A Change keeps errno. Inside
// os::InLibrary it records the outcome, but waits for no grace period.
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

  // These three record the call's outcome. `part` lies within the pages.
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
  // Blocks signals during the call. A handler that waited for a grace period would wait for
  // accesses that are waiting for this call.
  std::optional<os::NoSignals> no_signals_;
};

// Call this before freeing a block that stays in the allocator, which may hand it out again or
// unmap it unseen. The MRs over the block become kMayVanish, and their payloads are placed. The
// caller holds no lock of ours.
void before_free(os::Range block);

// Has the calling thread's end count as a free of its stack, which libc may then unmap unseen.
void watch_own_stack();

// Looks up what has become of some kIrregular bytes. It holds events::Lock, so the answer stays
// true while the object lives.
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
