// QP 1, through which the connection manager exchanges management datagrams.
#pragma once

#include <array>
#include <cstddef>

#include "os/address.hpp"

namespace hv::verbs {

using Mad = std::array<std::byte, 256>;

constexpr uint32_t kManagementQpn = 1;
constexpr uint32_t kManagementQkey = 0x80010000;

// The offsets and attribute ids in a CM MAD that are needed to find the process that it is for.
struct MadLayout {
  static constexpr uint32_t kAttribute = 16;
  static constexpr uint32_t kFirstId = 24;
  static constexpr uint32_t kSecondId = 28;
  static constexpr uint32_t kReq = 0x10;
  static constexpr uint32_t kRtu = 0x14;
  static constexpr uint32_t kSidrReq = 0x17;
  static constexpr uint32_t kSidrRep = 0x18;
  // A communication id is its process's block and a serial number, so it is unique on the host.
  static constexpr uint32_t kSerialBits = 22;

  static uint32_t half(std::span<const std::byte> mad, uint32_t at) {
    if (mad.size() != sizeof(Mad)) return 0;
    return std::to_integer<uint32_t>(mad[at]) << 8 | std::to_integer<uint32_t>(mad[at + 1]);
  }
};

// The blocks that a MAD's ids name. A request has no receiver yet, which gives 0.
inline uint32_t sender_of(std::span<const std::byte> mad) {
  return MadLayout::half(mad, MadLayout::kFirstId) >> (MadLayout::kSerialBits - 16);
}

inline uint32_t receiver_of(std::span<const std::byte> mad) {
  const uint32_t attribute = MadLayout::half(mad, MadLayout::kAttribute);
  if (attribute == MadLayout::kReq || attribute == MadLayout::kSidrReq) return 0;
  if (attribute == MadLayout::kSidrRep) return sender_of(mad);
  return MadLayout::half(mad, MadLayout::kSecondId) >> (MadLayout::kSerialBits - 16);
}

// The process or host with which MADs are exchanged.
struct MadPeer {
  static constexpr uint32_t kAnotherHost = UINT32_MAX;  // Or this host, if reached by the wire.

  [[nodiscard]] bool by_wire() const { return block == kAnotherHost; }

  uint32_t block = 0;  // The peer's block of QP numbers; 0 until that is known.
  os::Address ours;
  os::Address theirs;
  uint32_t has_crossed = 0;  // 1 once a MAD from this peer has passed cm::Transit.
};

// Sends MADs on either link. The caller holds the control mutex.
class MadSender {
 public:
  // Connects to the holder of a block, so that Management hears of its death. False if there is
  // no holder.
  virtual bool reach(uint32_t block) = 0;
  // The MAD may be lost, as any datagram may.
  virtual void send(const MadPeer& receiver, const Mad& mad) = 0;

 protected:
  ~MadSender() = default;
};

// Receives MADs. The background thread calls it, under the control mutex.
class Management {
 public:
  virtual ~Management() = default;
  virtual void receive(const MadPeer& sender, const Mad& mad) = 0;
  // A MAD that we sent has found no open UDP port.
  virtual void bounce(const MadPeer& receiver, const Mad& mad) = 0;
  // The process that held the block has gone, and all that it sent has been received.
  virtual void lose(uint32_t block) = 0;
  // True if the connection with this communication id of ours is in REP Sent.
  [[nodiscard]] virtual bool awaits_rtu(uint32_t id) const = 0;
};

}  // namespace hv::verbs
