// The ACK that a QP owes its peer. The receiving thread sets it and later sends it, unless a
// posting thread takes it first to piggyback it.
#pragma once

#include <atomic>

#include "transport/roce/packet.hpp"

namespace hv::roce {

// The RX lock guards all methods but take(), which needs no lock. The atomic is relaxed, since its
// word holds the whole ACK and orders nothing else.
class DelayedAck {
 public:
  explicit DelayedAck(ibv_qp_type type) : type_(type) {}

  // Returns how many packets the ACK now covers.
  uint32_t set(const Packet& ack, uint32_t more_packets) {
    const uint64_t word = uint64_t{1} << 63 | uint64_t{ack.msn} << 32 | ack.psn;
    if (word_.exchange(word, std::memory_order_relaxed) == 0) packets_ = 0;
    return packets_ += more_packets;
  }

  std::optional<Packet> take(uint32_t qpn) {
    return packet_of(word_.exchange(0, std::memory_order_relaxed), qpn);
  }

  // The receiving thread calls clear() only after the ACK has left. Otherwise a reply could
  // overtake the ACK.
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
  // The MSN and the PSN, with the top bit set. 0 if no ACK is owed.
  std::atomic<uint64_t> word_{0};
  uint32_t packets_ = 0;
};

}  // namespace hv::roce
