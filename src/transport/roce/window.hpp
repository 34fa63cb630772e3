// How much a requester may have in flight, and how soon it takes silence for loss. Sockets and
// Ethernet drop what they cannot hold, so this follows TCP: slow start, then additive increase.
#pragma once

#include <algorithm>
#include <cstdint>

#include "os/clock.hpp"

namespace hv::roce {

class Window {
 public:
  // In packets.
  [[nodiscard]] uint32_t size() const { return size_; }
  [[nodiscard]] os::Duration patience() const {
    return (kLeastPatience + 3 * round_trip_) * backoff_;
  }

  void acknowledged(uint32_t packets) {
    if (size_ < threshold_) {
      size_ = std::min(size_ + packets, threshold_);
    } else if ((credit_ += packets) >= size_) {
      credit_ = 0;
      size_ = std::min(size_ + 1, kLargest);
    }
  }

  void lost() { size_ = threshold_ = std::max(size_ / 2, kSmallest); }

  void timed_out() {
    // Further time-outs tell nothing new about the path.
    if (size_ > kSmallest) threshold_ = std::max(size_ * 3 / 4, kSmallest);
    size_ = kSmallest;
    backoff_ = std::min(2 * backoff_, kLargestBackoff);
  }

  // Something has arrived. Only a clean measurement ends the backing off altogether.
  void heard() { backoff_ = std::max(backoff_ / 2, 1U); }

  // Of a packet that was sent only once.
  void measured(os::Duration sample) {
    round_trip_ += (sample - round_trip_) / (sample > round_trip_ ? 2 : 8);
    backoff_ = 1;
  }

 private:
  static constexpr uint32_t kSmallest = 4;
  static constexpr uint32_t kLargest = 256;
  static constexpr uint32_t kLargestBackoff = 128;
  // Longer than a responder of ours holds an ACK back.
  static constexpr os::Duration kLeastPatience = std::chrono::milliseconds(4);

  uint32_t size_ = 32;
  uint32_t threshold_ = 96;
  uint32_t credit_ = 0;
  uint32_t backoff_ = 1;
  os::Duration round_trip_{};
};

}  // namespace hv::roce
