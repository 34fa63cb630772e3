#include "mr/memory_events.hpp"

namespace hv::mr::events {
namespace {

// Enough for about a million holes. After that the pool has to call malloc.
constexpr size_t kPoolBytes = size_t{64} << 20;

// The indexes, with their lock and their memory pool. It is made when the device is first opened,
// and never destroyed, since a wrapper may be about to use it.
struct Registry {
  Registry() { memory.wipe_on_fork(); }

  os::Mapping memory = os::Mapping::zeroed(sizeof(Watched) + kPoolBytes);
  Watched& indexes = *reinterpret_cast<Watched*>(memory.data());
  std::mutex mutex;
  std::pmr::monotonic_buffer_resource arena{memory.data() + sizeof(Watched), kPoolBytes,
                                            std::pmr::new_delete_resource()};
  std::pmr::unsynchronized_pool_resource pool{&arena};
  uint64_t last_serial = 0;
};

std::atomic<Registry*> the_registry;

// Acquire: the registry's members are constructed. Pairs with the release in Listener's
// constructor.
Registry& registry() { return *the_registry.load(std::memory_order_acquire); }

// The child abandons its parent's registry, whose lock may be held.
[[gnu::constructor]] void forget_in_children() {
  pthread_atfork(nullptr, nullptr, [] {
    watched = nullptr;
    the_registry = nullptr;
  });
}

// Restores errno at the end of a scope, since the program reads the errno of the wrapped call.
class KeptErrno {
 public:
  KeptErrno() = default;
  ~KeptErrno() { errno = error_; }
  KeptErrno(const KeptErrno&) = delete;
  KeptErrno& operator=(const KeptErrno&) = delete;

 private:
  int error_ = errno;
};

}  // namespace

Lock::Lock() : held_(registry().mutex) {}

// Devices are opened one at a time, so making the registry needs no lock.
Listener::Listener(std::function<void(uint32_t)> quiesce) : quiesce_(std::move(quiesce)) {
  if (watched) return;
  the_registry.store(new Registry, std::memory_order_release);
  watched = &registry().indexes;
}

void Listener::await_events() const {
  // Acquire: the callers have finished with the device. Pairs with Affected::quiesce().
  for (os::Backoff backoff; callers_.load(std::memory_order_acquire) != 0;) backoff.pause();
}

Watch::Watch(Listener& listener, KeyEntry& entry, uint32_t lkey, os::Range bytes, int needed,
             bool shared)
    : listener_(listener),
      entry_(entry),
      lkey_(lkey),
      bytes_(bytes),
      needed_(needed),
      shared_(shared),
      cautions_(entry.cautions.load(std::memory_order_relaxed)),
      holes_(&registry().pool),
      protected_(&registry().pool) {
  const Lock lock;
  Watched& indexes = registry().indexes;
  if (indexes.all.full()) refuse(ENOMEM, {Reason::kPastLimit, "max_mr", kMaxRegions, kMaxRegions});
  serial_ = ++registry().last_serial;
  slot_ = indexes.all.insert(bytes, *this);
  unfreed_slot_ = indexes.unfreed.insert(bytes, *this);
}

Watch::~Watch() {
  const Lock lock;
  Watched& indexes = registry().indexes;
  indexes.all.erase(slot_);
  if (unfreed_slot_ != 0) {
    indexes.unfreed.erase(unfreed_slot_);
  } else {
    indexes.freed = indexes.freed - 1;
  }
  // The two sets' nodes must go back to the pool while the lock is held.
  holes_.remove(bytes_);
  protected_.remove(bytes_);
}

void Watch::publish() {
  const os::Range irregular = holes_.hull() | protected_.hull() | changing_;
  ++version_;
  settled_ = settled_ & irregular;
  // A reader may see one old bound and one new, which still take in what both hulls have in common.
  if (!irregular.empty()) {
    entry_.irregular_begin = irregular.begin;
    entry_.irregular_end = irregular.end;
  }
  // Seq_cst: publishes the irregular range, and precedes the caller's grace period. Pairs with the
  // load in KeyEntry::cautions_for().
  entry_.cautions.store(cautions_ | (irregular.empty() ? 0 : KeyEntry::kIrregular),
                        std::memory_order_seq_cst);
}

Affected::Affected() : items_(&registry().pool) {}

void Affected::add(const Watch& watch) { items_.push_front({watch.slot_, watch.serial_}); }

Watch* Affected::find(const Item& item) {
  Watch* watch = registry().indexes.all.at(item.slot);
  return watch && watch->serial_ == item.serial ? watch : nullptr;
}

template <class Wanted>
void Affected::quiesce(Wanted wanted) const {
  const os::NoCancel no_cancel;
  for (const Item& item : items_) {
    std::optional<Lock> lock(std::in_place);
    Watch* watch = find(item);
    if (!watch || !wanted(*watch)) continue;
    Listener& listener = watch->listener_;
    const uint32_t lkey = watch->lkey_;
    const uint32_t version = watch->version_;
    // Relaxed: the MR's deregistration takes the lock before anyone awaits this count.
    listener.callers_.fetch_add(1, std::memory_order_relaxed);
    lock.reset();
    listener.quiesce_(lkey);
    listener.callers_.fetch_sub(1, std::memory_order_release);
    lock.emplace();
    watch = find(item);
    if (watch && watch->version_ == version)
      watch->settled_ = watch->holes_.hull() | watch->protected_.hull() | watch->changing_;
  }
}

Change::Change(Kind kind, os::Range pages, int protection)
    : kind_(kind), pages_(pages), protection_(protection) {
  const KeptErrno kept;
  {
    const Lock lock;
    registry().indexes.all.any_of(pages, [&](Watch& watch) {
      if (!concerns(watch)) return false;
      affected_.add(watch);
      ++watch.changes_;
      if (endangers(watch)) {
        watch.changing_ = watch.changing_ | (pages & watch.bytes_);
        watch.publish();
      }
      return false;
    });
  }
  if (affected_.empty()) return;
  if (may_wait_) {
    affected_.quiesce([&](const Watch& watch) {
      const os::Range part = pages & watch.bytes_;
      return endangers(watch) && (part & watch.settled_) != part;
    });
  }
  no_signals_.emplace();
  record([](Watch& watch) { ++watch.calls_; });
}

Change::~Change() {
  if (affected_.empty()) return;
  const KeptErrno kept;
  const Lock lock;
  affected_.for_each([](Watch& watch) {
    --watch.calls_;
    if (--watch.changes_ == 0) watch.changing_ = {};
    watch.publish();
  });
  affected_.clear();
}

bool Change::concerns(const Watch& watch) const {
  const os::Range part = pages_ & watch.bytes_;
  if (watch.holes_.covers(part)) return false;
  if (kind_ == Kind::kProtect) return endangers(watch) || watch.protected_.overlaps(part);
  return kind_ == Kind::kUnmap || watch.unfreed_slot_ == 0;
}

bool Change::endangers(const Watch& watch) const { return watch.needed_ & ~protection_; }

template <class Callback>
void Change::record(Callback callback) const {
  if (affected_.empty()) return;
  const KeptErrno kept;
  const Lock lock;
  affected_.for_each(callback);
}

void Change::unmapped(os::Range part) const {
  record([&](Watch& watch) { watch.holes_.add(part & watch.bytes_); });
}

void Change::may_have_unmapped() const {
  record([](Watch& watch) { watch.cautions_ |= KeyEntry::kMayVanish; });
}

void Change::protection_set(bool succeeded, bool keyed) const {
  record([&](Watch& watch) {
    watch.keyed_ |= keyed;
    if (endangers(watch)) {
      watch.protected_.add(pages_ & watch.bytes_);
    } else if (succeeded && !watch.keyed_) {
      watch.protected_.remove(pages_);
    }
  });
}

void before_free(os::Range block) {
  const KeptErrno kept;
  const os::InLibrary in_library;
  Watched& indexes = registry().indexes;
  Affected affected;
  {
    const Lock lock;
    indexes.unfreed.any_of(block, [&](Watch& watch) {
      affected.add(watch);
      watch.cautions_ |= KeyEntry::kMayVanish;
      watch.publish();
      return false;
    });
  }
  // The MRs stay in `unfreed` until their payloads are placed, so that another thread's free waits
  // for that too.
  affected.quiesce([](const Watch& watch) { return watch.unfreed_slot_ != 0; });
  const Lock lock;
  affected.for_each([&](Watch& watch) {
    if (watch.unfreed_slot_ == 0) return;
    indexes.unfreed.erase(std::exchange(watch.unfreed_slot_, 0));
    indexes.freed.add();
  });
  affected.clear();
}

void watch_own_stack() {
  static thread_local const struct Stack {
    Stack() {
      pthread_attr_t attributes;
      if (gettid() == getpid() || pthread_getattr_np(pthread_self(), &attributes) != 0) return;
      void* lowest = nullptr;
      size_t size = 0;
      pthread_attr_getstack(&attributes, &lowest, &size);
      pthread_attr_destroy(&attributes);
      bytes = {reinterpret_cast<uintptr_t>(lowest), reinterpret_cast<uintptr_t>(lowest) + size};
    }
    ~Stack() {
      if (touch_unfreed(bytes)) before_free(bytes);
    }
    Stack(const Stack&) = delete;
    Stack& operator=(const Stack&) = delete;

    os::Range bytes;
  } stack;
}

Inspection::Inspection(const KeyEntry& region, os::Range bytes) {
  for (os::Backoff backoff;; backoff.pause()) {
    lock_.emplace();
    const Watch* found = nullptr;
    if (!registry().indexes.all.any_of(
            bytes, [&](const Watch& watch) { return &(found = &watch)->entry_ == &region; })) {
      return;
    }
    if (found->calls_ == 0) {
      unmapped = found->holes_.overlaps(bytes);
      is_protected = found->protected_.overlaps(bytes);
      maybe_shared = found->shared_;
      return;
    }
    lock_.reset();
  }
}

}  // namespace hv::mr::events
