// The destinations of the payloads that one connected QP has left in its peer's CQEs. A later
// request that overlaps a destination must take effect after that payload, whether or not the peer
// has polled.
#pragma once

#include <memory>
#include <span>

#include "transport/qp_view.hpp"

namespace hv::transport {

// Guarded by the QP's send lock.
class PayloadLog {
 public:
  // Call this before anything else whenever the target may have been reset.
  void follow(const QpView& target) {
    if (&target.consumption != consumption_ || target.word.generation() != generation_) [[unlikely]]
      begin(target);
  }

  // Makes room for one more payload. False if there is no memory.
  [[nodiscard]] bool make_room() { return has_room() || grow(); }
  [[nodiscard]] bool has_room() const { return end_ != limit_; }
  // `number` is the payload's place among the target QP's CQEs. `source` is in the target's
  // segment.
  void add(uint64_t number, uint64_t address, uint32_t length, const std::byte* source) {
    *end_++ = {number, address, source, length};
  }
  // Says that the destinations up to payload `number` are unknown, so only the target can place
  // those.
  void lose_track(uint64_t number) { unknown_ = number; }

  [[nodiscard]] bool overlaps(os::Range bytes) {
    return (!entries().empty() || unknown_ != 0) && search(bytes);
  }
  // True if the target has yet to place some payloads.
  [[nodiscard]] bool pending() { return trim(), !entries().empty(); }
  // Has all the payloads placed. False if that takes time, so that the caller must try again.
  bool settle(const QpView& target, shm::Hazard& hazard);

 private:
  struct Entry {
    [[nodiscard]] os::Range bytes() const { return {address, address + length}; }

    uint64_t number;
    uint64_t address;
    const std::byte* source;
    uint32_t length;
  };

  // Oldest first. Some may have been placed since.
  [[nodiscard]] std::span<Entry> entries() const { return {room_.get(), end_}; }
  void begin(const QpView& target);
  void clear();
  void trim();
  bool grow();
  bool search(os::Range bytes);
  bool take_over(const QpView& target, shm::Hazard& hazard);

  std::unique_ptr<Entry[]> room_;
  Entry* end_ = nullptr;
  Entry* limit_ = nullptr;
  uint64_t unknown_ = 0;
  shm::Consumption* consumption_ = nullptr;
  uint32_t generation_ = 0;
  // One range that covers the first `in_hull_` entries. It is extended lazily, so sends do not pay
  // for it.
  os::Range hull_;
  size_t in_hull_ = 0;
  uint64_t asked_for_ = 0;  // The last payload for which we have woken the target.
  os::Instant next_look_;
};

}  // namespace hv::transport
