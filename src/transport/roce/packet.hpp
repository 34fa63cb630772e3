// RoCEv2 packets: what is inside the UDP payload.
#pragma once

#include <optional>
#include <span>

#include "transport/rules/responder_rules.hpp"

namespace hv::roce {

constexpr size_t kBthSize = 12;
constexpr size_t kAethSize = 4;
constexpr size_t kIcrcSize = 4;
constexpr size_t kLongestPacket = kBthSize + 28 + mtu_bytes(kLargestMtu) + kIcrcSize;
constexpr uint32_t kMsnMask = (1 << 24) - 1;

using Bytes = std::span<const std::byte>;

// An AETH's syndrome. An RNR NAK has its timer in the low five bits.
enum Syndrome : uint8_t {
  kAck = 0x1f,  // With no limit on credits.
  kRnrNak = 0x20,
  kSequenceNak = 0x60,
  kInvalidRequestNak,
  kAccessNak,
  kOperationNak,
};

// The fields of all of a packet's transport headers. A field that the packet lacks is zero.
struct Packet {
  enum class Kind : uint8_t { kRequest, kUnknownRequest, kResponse, kAtomicResponse, kAck };

  [[nodiscard]] bool is_request() const { return kind <= Kind::kUnknownRequest; }

  Kind kind = Kind::kRequest;
  ibv_qp_type type = IBV_QPT_RC;  // The type of the requester's QP, also in a response.
  // Only a message's last packet has an immediate or an rkey to invalidate.
  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE;
  bool first = true;
  bool last = true;
  bool solicited = false;
  bool wants_ack = false;
  uint32_t qpn = 0;
  uint32_t psn = 0;
  uint32_t qkey = 0;
  uint32_t source_qpn = 0;
  uint32_t srqn = 0;
  uint64_t address = 0;
  uint32_t rkey = 0;
  uint32_t length = 0;    // Of the whole write, read or flush.
  uint64_t swap_add = 0;  // In an atomic's response, the original value.
  uint64_t compare = 0;
  // An immediate in network order, or the rkey to invalidate in host order.
  uint32_t immediate = 0;
  uint8_t placement = 0;
  uint8_t level = 0;
  uint8_t syndrome = 0;
  uint32_t msn = 0;
  Bytes payload;
};

// The header of a WR's first packet, without its QP number and PSN.
Packet request_header(const ibv_send_wr& wr, ibv_qp_type type, uint32_t length);
// Turns a message's header into that of packet `index` of its `count` packets.
Packet segment_of(Packet header, uint32_t index, uint32_t count);

// The size of the UDP payload: headers, payload, padding and ICRC.
size_t packet_size(const Packet& packet, size_t payload);
// Writes the headers and the padding, and returns where the payload goes.
std::byte* encode(const Packet& packet, size_t payload, std::byte* to);
// Gives nothing for a packet that is malformed, or of another partition or transport. Does not
// check the ICRC.
std::optional<Packet> decode(Bytes bytes);

// How far `psn` is ahead of `from`; negative if it is behind.
constexpr int32_t psn_distance(uint32_t psn, uint32_t from) {
  return static_cast<int32_t>((psn - from) << 8) >> 8;
}

}  // namespace hv::roce
