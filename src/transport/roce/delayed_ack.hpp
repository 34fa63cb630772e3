// The ACK that a QP owes. The receiving thread sets it and sends it, unless a post takes it first.
#pragma once

#include <atomic>

#include "transport/roce/packet.hpp"

namespace hv::roce {

// Relaxed: the word is the whole message.
class DelayedAck {
 public:
  explicit DelayedAck(ibv_qp_type type) : type_(type) {}

  // Returns how many packets it now covers.
  uint32_t set(const Packet& ack, uint32_t more_packets) {
    const uint64_t word = uint64_t{1} << 63 | uint64_t{ack.msn} << 32 | ack.psn;
    if (word_.exchange(word, std::memory_order_relaxed) == 0) packets_ = 0;
    return packets_ += more_packets;
  }

  std::optional<Packet> take(uint32_t qpn) {
    return packet_of(word_.exchange(0, std::memory_order_relaxed), qpn);
  }

  // The receiving thread lets it stand until it has left, or a reply could overtake it.
  [[nodiscard]] std::optional<Packet> peek(uint32_t qpn) const {
    return packet_of(word_.load(std::memory_order_relaxed), qpn);
  }
  void clear() { word_.store(0, std::memory_order_relaxed); }

 private:
  [[nodiscard]] std::optional<Packet> packet_of(uint64_t word, uint32_t qpn) const {
    if (word == 0) return std::nullopt;
    return Packet{.kind = Packet::Kind::kAck,
                  .type = type_,
                  .qpn = qpn,
                  .psn = static_cast<uint32_t>(word),
                  .syndrome = kAck,
                  .msn = static_cast<uint32_t>(word >> 32) & kMsnMask};
  }

  const ibv_qp_type type_;
  std::atomic<uint64_t> word_{0};  // The MSN and the PSN, with the top bit set; or 0.
  uint32_t packets_ = 0;
};

}  // namespace hv::roce
