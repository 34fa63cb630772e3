// The connection manager's messages, and their form as management datagrams (MADs).
#pragma once

#include <optional>
#include <span>

#include "verbs/management.hpp"

namespace hv::cm {

using verbs::Mad;

// The MAD's attribute id.
enum class Kind : uint16_t {
  kReq = 0x10,
  kMra,
  kRej,
  kRep,
  kRtu,
  kDreq,
  kDrep,
  kSidrReq,
  kSidrRep,
};

static_assert(static_cast<uint32_t>(Kind::kReq) == verbs::MadLayout::kReq &&
              static_cast<uint32_t>(Kind::kSidrReq) == verbs::MadLayout::kSidrReq &&
              static_cast<uint32_t>(Kind::kSidrRep) == verbs::MadLayout::kSidrRep);

// The message that a REJ or an MRA answers.
enum Subject : uint8_t { kAboutReq, kAboutRep, kAboutOther };

// A REJ's reason, and a SIDR REP's status.
enum Verdict : uint16_t {
  kSidrAccepted = 0,
  kSidrUnsupported = 1,
  kSidrRejected = 2,
  kTimedOut = 4,
  kInvalidCommId = 6,
  kInvalidServiceId = 8,
  kInvalidTransport = 9,
  kStaleConnection = 10,
  kInvalidMtu = 26,
  kConsumerReject = 28,
  kVendorOptionUnsupported = 35,
};

// A decoded CM message. The fields that its kind lacks are zero.
struct Message {
  Kind kind = Kind::kReq;
  uint64_t transaction = 0;
  uint32_t local_id = 0;   // The sender's communication id, or a SIDR REQ's request id.
  uint32_t remote_id = 0;  // The receiver's communication id.
  uint64_t service_id = 0;
  uint64_t guid = 0;  // The sender's CA GUID. In a REJ, the additional reject information (ARI).
  uint32_t qpn = 0;   // The sender's QP number; in a DREQ, the receiver's.
  uint32_t qkey = 0;
  uint32_t psn = 0;  // The first PSN that the sender expects to receive.
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t transport = 0;  // 0 for RC, 1 for UC.
  uint8_t flow_control = 0;
  uint8_t retry_count = 0;
  uint8_t rnr_retry_count = 0;
  uint8_t srq = 0;
  uint8_t mtu = 0;
  uint8_t max_retries = 0;
  // Each time-out is an exponent: the time is 4.096 us * 2^value.
  uint8_t sender_timeout = 0;  // How long the sender may take to answer. An MRA's service timeout.
  uint8_t receiver_timeout = 0;
  uint8_t ack_timeout = 0;
  os::Address sender_gid;
  os::Address receiver_gid;
  uint32_t flow_label = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  uint8_t subject = kAboutReq;
  uint16_t verdict = 0;
  uint8_t ari_length = 0;
  std::array<uint8_t, 224> private_data{};

  bool operator==(const Message&) const = default;
};

constexpr bool is_request(Kind kind) { return kind == Kind::kReq || kind == Kind::kSidrReq; }
size_t private_data_size(Kind kind);

Mad encode(const Message& message);
// Returns nothing for a MAD that is not one of the CM messages in Kind.
std::optional<Message> decode(std::span<const std::byte> mad);

constexpr uint64_t service_id(uint16_t port_space, uint16_t port) {
  return uint64_t{port_space} << 16 | port;
}

// The RDMA IP CM header, with which the private data of a REQ or a SIDR REQ begins.
struct IpHeader {
  static constexpr size_t kSize = 36;

  static std::optional<IpHeader> of(const Message& request);
  void write_to(Message& request) const;

  os::Address source;
  os::Address destination;
  uint16_t source_port = 0;
};

}  // namespace hv::cm
