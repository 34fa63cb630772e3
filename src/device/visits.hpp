// How a process takes back a key or a QP that a requester may be using, with no lock between them.
//
// A requester first shows, in its own segment, what it is about to use, and then checks that this
// is valid. The owner first makes it invalid, and then waits for the visits that show it.
#pragma once

#include <array>
#include <atomic>

#include "device/limits.hpp"
#include "os/thread.hpp"

namespace hv::device {

// What an owner has taken back.
struct Revoked {
  enum class Kind { kQp, kRegion, kWindow };

  static Revoked qp(uint32_t qpn) { return {Kind::kQp, qpn}; }
  static Revoked region(uint32_t key) { return {Kind::kRegion, key}; }
  static Revoked window(uint32_t key) { return {Kind::kWindow, key}; }

  Kind kind;
  uint32_t name = 0;
};

struct VisitTable {
  // A visit within another takes a record from here on, so that outer ones cannot hold them all.
  static constexpr uint32_t kInner = 64;
  static constexpr uint32_t kRecords = 2 * kInner;

  // From the top: a count of visits (8 bits), the QP visited (24; 0 for none), and a key (32).
  struct alignas(os::kApart) Record {
    std::atomic<uint64_t> word;
  };
  static uint64_t count(uint64_t word) { return word >> 56; }
  static uint32_t qpn(uint64_t word) { return (word >> 32) & kQpnMask; }

  // Calls `wait(done)` for each visit to what process `block` has revoked, and stops if that gives
  // false. A region's owner also waits for all its own requests, which may have it in an SGE.
  template <class Wait>
  bool await(const Revoked& revoked, uint32_t block, bool own, Wait wait) const {
    const auto concerns = [&](uint64_t word) {
      if (qpn(word) == 0) return false;
      if (revoked.kind == Revoked::Kind::kQp) return qpn(word) == revoked.name;
      // All the keys of a region, or of a window, differ only in their tags.
      return (own && revoked.kind == Revoked::Kind::kRegion) ||
             (block_of(qpn(word)) == block &&
              static_cast<uint32_t>(word) >> 8 == revoked.name >> 8);
    };
    // These loads pair with the stores in Visit, and follow the caller's seq_cst revocation.
    const uint32_t records_used = std::min(used.load(std::memory_order_seq_cst), kRecords);
    for (uint32_t i = 0; i < records_used; ++i) {
      const uint64_t first = records[i].word.load(std::memory_order_seq_cst);
      const auto done = [&] {
        const uint64_t now = records[i].word.load(std::memory_order_acquire);
        return count(now) != count(first) || !concerns(now);
      };
      if (concerns(first) && !wait(done)) return false;
    }
    return true;
  }

  alignas(os::kApart) std::atomic<uint32_t> used;
  std::array<Record, kRecords> records;
};

class Visit {
 public:
  // `hint` is the record that the caller had last. `key` is the one that it expects to use.
  Visit(VisitTable& table, uint32_t& hint, uint32_t qpn, uint32_t key) {
    const uint64_t shown = uint64_t{std::max(qpn & kQpnMask, 1U)} << 32 | key;
    for (os::Backoff backoff;; backoff.pause()) {
      uint32_t used = table.used.load(std::memory_order_seq_cst);
      while (used <= hint && !table.used.compare_exchange_weak(used, hint + 1)) {
      }
      record_ = &table.records[hint].word;
      uint64_t idle = record_->load(std::memory_order_relaxed);
      word_ = VisitTable::count(idle) << 56 | shown;
      // Pairs with VisitTable::await(), and precedes the caller's seq_cst checks.
      if (VisitTable::qpn(idle) == 0 && record_->compare_exchange_strong(idle, word_)) [[likely]]
        return;
      hint = (hint & VisitTable::kInner) | (hint + 1) % VisitTable::kInner;
    }
  }

  // Pairs with the acquire in VisitTable::await(): we touch nothing after it.
  ~Visit() { record_->store((VisitTable::count(word_) + 1) << 56, std::memory_order_release); }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  [[nodiscard]] uint32_t key() const { return static_cast<uint32_t>(word_); }

  void turn_to(uint32_t qpn) {
    word_ = VisitTable::count(word_) << 56 | uint64_t{qpn} << 32 | key();
    record_->store(word_, std::memory_order_seq_cst);  // Pairs with VisitTable::await().
  }

  // Turns to another key, and gives up the one before.
  void use(uint32_t wanted) {
    if (wanted == key()) [[likely]]
      return;
    word_ = word_ >> 32 << 32 | wanted;
    record_->store(word_, std::memory_order_seq_cst);  // Pairs with VisitTable::await().
  }

 private:
  std::atomic<uint64_t>* record_ = nullptr;
  uint64_t word_ = 0;
};

}  // namespace hv::device
