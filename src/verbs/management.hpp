// QP 1, through which the connection manager exchanges management datagrams.
#pragma once

#include <array>
#include <cstddef>

#include "os/address.hpp"
#include "os/bits.hpp"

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
};

// The fields at those offsets. All are 0 if the bytes are not a whole MAD.
struct MadIds {
  explicit MadIds(std::span<const std::byte> mad) {
    if (mad.size() != sizeof(Mad)) return;
    os::BitReader(mad.subspan(MadLayout::kAttribute))(16, attribute);
    os::BitReader(mad.subspan(MadLayout::kFirstId))(32, first, 32, second);
  }

  uint32_t attribute = 0;
  uint32_t first = 0;
  uint32_t second = 0;
};

// The blocks that a MAD's ids name. A request has no receiver yet, which gives 0.
inline uint32_t sender_of(std::span<const std::byte> mad) {
  return MadIds(mad).first >> MadLayout::kSerialBits;
}

inline uint32_t receiver_of(std::span<const std::byte> mad) {
  const MadIds ids(mad);
  if (ids.attribute == MadLayout::kReq || ids.attribute == MadLayout::kSidrReq) return 0;
  return (ids.attribute == MadLayout::kSidrRep ? ids.first : ids.second) >> MadLayout::kSerialBits;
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
