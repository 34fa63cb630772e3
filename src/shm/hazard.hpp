// Hazard pointers: how a process revokes a key or a QP that a requester may be using, with no lock
// between them.
//
// A requester first shows, in its own segment, what it is about to use, and then checks that this
// is valid. The owner first makes it invalid, and then waits for the hazard pointers that show it:
// the grace period. It need not wait for a requester that is stopped. It cancels that one's hazard
// pointer, and empties the iovec of the system call that it may be about to make. Such a straggler
// touches no registered byte afterwards. tests/model checks this protocol.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "base/qp_number.hpp"
#include "os/atomic.hpp"
#include "os/thread.hpp"

namespace hv::shm {

// The QP, key or right that an owner has revoked, and for which it waits.
struct Revoked {
  enum class Kind { kQp, kPayloads, kRegion, kWindow };

  static Revoked qp(uint32_t qpn) { return {Kind::kQp, qpn}; }
  // The right of the QP's requester to place its own payloads, when the owner is stopped.
  static Revoked payloads(uint32_t qpn) { return {Kind::kPayloads, qpn}; }
  static Revoked region(uint32_t key) { return {Kind::kRegion, key}; }
  static Revoked window(uint32_t key) { return {Kind::kWindow, key}; }

  Kind kind;
  uint32_t name = 0;
};

// How the holder of a hazard pointer is touching the owner's memory at this moment.
enum class Touch : uint64_t {
  kNothing,
  kSystemCall,  // Through the record's iovecs, which the owner can empty.
  kDirect,      // With plain loads and stores, which nobody can call off.
};

// The most pieces that one system call, or one turn of the request ring, moves.
constexpr size_t kMaxPieces = 32;

// One hazard pointer, in its requester's segment. Whichever thread acquires it writes `word`, and
// an owner that waits for it writes `cancelled_at`. No lock guards it.
struct alignas(os::kCacheLinePair) HazardRecord {
  // The word is, from the top: a count of uses (6 bits), a Touch (2), a QP (24; 0 while the record
  // is free), and a key (32).
  static constexpr unsigned kTouchShift = 56;
  static constexpr uint64_t kOneUse = uint64_t{1} << 58;
  static uint64_t uses(uint64_t of) { return of & -kOneUse; }
  static Touch touch(uint64_t of) { return static_cast<Touch>(of >> kTouchShift & 3); }
  static uint32_t qpn(uint64_t of) { return (of >> 32) & kQpnMask; }

  // Takes the record if it is free, and shows a QP, a key and a touch. `held` gets the whole word.
  bool acquire(uint64_t shown, uint64_t& held) {
    uint64_t free = uses(word.load(std::memory_order_relaxed));
    // Seq_cst: either the owner's scan in HazardTable::await() sees this word, or the caller's
    // checks, which are seq_cst too, see the revocation.
    return word.compare_exchange_strong(free, held = free | shown);
  }
  // Frees the record. Release: the holder's accesses to the owner's memory are complete. Pairs with
  // the acquire in HazardTable::await().
  void release(uint64_t held) { word.store((held | (kOneUse - 1)) + 1, std::memory_order_release); }
  // Relaxed: an owner goes on without the holder only 10 ms after it has set the flag.
  [[nodiscard]] bool cancelled() const { return cancelled_at.load(std::memory_order_relaxed) != 0; }

  // The owner calls this repeatedly while it waits. True once the holder is a straggler, which can
  // no longer touch registered bytes.
  template <class Stopped>
  bool cancel(Stopped holder_is_stopped) {
    // A holder that is merely slow nearly always finishes within this time.
    constexpr uint64_t kCancelAfterTicks = 10'000'000;
    // Seq_cst: either Hazard::begin() sees the cancellation, or the load below sees its Touch.
    const uint64_t since = cancelled_at.load(std::memory_order_seq_cst);
    if (since == 0) cancelled_at.store(os::ticks(), std::memory_order_seq_cst);
    if (since == 0 || os::ticks() - since < kCancelAfterTicks) return false;
    const Touch now = touch(word.load(std::memory_order_seq_cst));
    if (now != Touch::kSystemCall) return now == Touch::kNothing;
    if (!holder_is_stopped()) return false;
    // The kernel reads the iovecs when the call begins, and a stopped thread is not inside it.
    std::atomic_ref(iovecs[0].iov_base).store(nullptr, std::memory_order_seq_cst);
    return holder_is_stopped();
  }

  std::atomic<uint64_t> word;
  std::atomic<uint64_t> cancelled_at;  // In os::ticks(), or 0.
  std::array<iovec, kMaxPieces> iovecs;
};

// All of a process's hazard pointers, in its segment, where owners scan them.
struct HazardTable {
  // An XRC request holds two hazard pointers. The second takes a record from this index on, so that
  // threads which hold their first cannot take all records and deadlock.
  static constexpr uint32_t kInner = 64;
  static constexpr uint32_t kRecords = 2 * kInner;

  // Calls `wait(record, done)` for each hazard pointer that shows what the process with `block` has
  // revoked, and stops if that gives false. `done` may be kept for later. `own` says that this
  // table is the owner's: it then waits for all hazard pointers if an MR is revoked, since any
  // local SGE may name the MR.
  template <class Wait>
  bool await(const Revoked& revoked, uint32_t block, bool own, Wait wait) {
    const auto concerns = [=](uint64_t word) {
      const uint32_t qpn = HazardRecord::qpn(word);
      if (qpn == 0) return false;
      if (revoked.kind == Revoked::Kind::kQp) return qpn == revoked.name;
      if (revoked.kind == Revoked::Kind::kPayloads) return !own && qpn == revoked.name;
      // All the keys of an MR, or of a window, differ only in their tags.
      return (own && revoked.kind == Revoked::Kind::kRegion) ||
             (block_of(qpn) == block && static_cast<uint32_t>(word) >> 8 == revoked.name >> 8);
    };
    // Seq_cst: these loads follow the caller's revocation, and pair with HazardRecord::acquire()
    // and Hazard::show(). The acquire in `done` orders the holder's accesses before the caller's.
    const uint32_t records_used = std::min(used.load(std::memory_order_seq_cst), kRecords);
    for (uint32_t i = 0; i < records_used; ++i) {
      const uint64_t first = records[i].word.load(std::memory_order_seq_cst);
      const auto done = [concerns, first, record = &records[i]] {
        const uint64_t now = record->word.load(std::memory_order_acquire);
        return HazardRecord::uses(now) != HazardRecord::uses(first) || !concerns(now);
      };
      if (concerns(first) && !wait(records[i], done)) return false;
    }
    return true;
  }

  // Acquire: the accesses made under hazard pointers that have been released. A peer's grace period
  // gives the same order, but TSan cannot follow it through another process. Pairs with
  // HazardRecord::release().
  void follow_holders() const {
    for (uint32_t i = 0; i < std::min(used.load(std::memory_order_relaxed), kRecords); ++i)
      (void)records[i].word.load(std::memory_order_acquire);
  }

  alignas(os::kCacheLinePair) std::atomic<uint32_t> used;  // No later record has been used.
  std::array<HazardRecord, kRecords> records;
};

// Remembers which hazard record a QP used last, so that the record stays in one core's cache. The
// lock of the hint's user guards it.
class HazardHint {
 public:
  explicit HazardHint(HazardTable& table, bool inner = false) : table_(table) {
    turn_to(inner ? HazardTable::kInner : 0);
  }

  [[nodiscard]] HazardRecord& record() const { return *record_; }

 private:
  friend class Hazard;

  void turn_to(uint32_t index) {
    // Seq_cst: a scan that could see the record in use also sees `used` cover it. Pairs with the
    // load in HazardTable::await().
    uint32_t used = table_.used.load(std::memory_order_seq_cst);
    while (used <= index && !table_.used.compare_exchange_weak(used, index + 1)) {
    }
    record_ = &table_.records[index];
  }

  [[gnu::noinline]] void turn_to_next() {
    const auto index = static_cast<uint32_t>(record_ - table_.records.data());
    const uint32_t next = (index + 1) % HazardTable::kInner;
    if (next == 0) sched_yield();  // Every record's holder may be waiting for a processor.
    turn_to((index & HazardTable::kInner) | next);
  }

  HazardTable& table_;
  HazardRecord* record_ = nullptr;
};

// Holds a hazard pointer for one request, on the requester's stack.
class Hazard {
 public:
  // `qpn` is the target QP, and is not 0. `key` is the key that the caller expects to use.
  Hazard(HazardHint& hint, uint32_t qpn, uint32_t key, Touch touch = Touch::kNothing) {
    while (!(record_ = hint.record_)->acquire(word_for(qpn, key, touch), word_))
      [[unlikely]] hint.turn_to_next();
  }
  // Takes over a record that the caller has acquired.
  Hazard(HazardRecord& record, std::adopt_lock_t)
      : record_(&record), word_(record.word.load(std::memory_order_relaxed)) {}
  ~Hazard() { record_->release(word_); }

  static uint64_t word_for(uint32_t qpn, uint32_t key, Touch touch = Touch::kNothing) {
    return bits_of(touch) | uint64_t{qpn} << 32 | key;
  }
  Hazard(const Hazard&) = delete;
  Hazard& operator=(const Hazard&) = delete;

  [[nodiscard]] uint32_t key() const { return static_cast<uint32_t>(word_); }

  // turn_to() and use() show another QP or key, and stop protecting the previous one.
  void turn_to(uint32_t qpn) {
    if (qpn != HazardRecord::qpn(word_))
      show((word_ & ~(uint64_t{kQpnMask} << 32)) | uint64_t{qpn} << 32);
  }
  void use(uint32_t wanted) {
    if (wanted != key()) show(word_ >> 32 << 32 | wanted);
  }

  // The iovecs of one side of a system call that copies, whichever side. Fill them in before
  // begin().
  [[nodiscard]] std::array<iovec, kMaxPieces>& iovecs() const { return record_->iovecs; }
  // Whether a system call failed because the owner emptied its iovecs. Relaxed: the kernel has read
  // the same store.
  [[nodiscard]] bool iovecs_emptied() const {
    return !std::atomic_ref(record_->iovecs[0].iov_base).load(std::memory_order_relaxed);
  }

  [[nodiscard]] bool cancelled() const { return record_->cancelled(); }

  // True, once, if an owner may have gone on without waiting for us. The caller's checks then see
  // what was revoked.
  [[nodiscard]] bool take_cancellation() { return cancelled() && !begin(Touch::kNothing); }

  // Announces an access to registered bytes. False if an owner has cancelled the hazard pointer:
  // the caller must then repeat its checks.
  [[nodiscard]] bool begin(Touch touch) {
    show(word_ | bits_of(touch));
    // Seq_cst: either HazardRecord::cancel() sees the Touch, or this load sees the cancellation.
    // The exchange makes the revocation visible to the caller's checks.
    if (record_->cancelled_at.load(std::memory_order_seq_cst) == 0) [[likely]]
      return true;
    end();
    record_->cancelled_at.exchange(0, std::memory_order_seq_cst);
    return false;
  }

  void end() {
    word_ &= ~(uint64_t{3} << HazardRecord::kTouchShift);
    // Release: the bytes are written. Pairs with the load in HazardRecord::cancel().
    record_->word.store(word_, std::memory_order_release);
  }

 private:
  static uint64_t bits_of(Touch touch) {
    return static_cast<uint64_t>(touch) << HazardRecord::kTouchShift;
  }

  // Seq_cst, for the reason given in HazardRecord::acquire().
  void show(uint64_t word) { record_->word.store(word_ = word, std::memory_order_seq_cst); }

  HazardRecord* record_ = nullptr;
  uint64_t word_ = 0;
};

}  // namespace hv::shm
