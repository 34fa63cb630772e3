#include "cm/message.hpp"

#include <algorithm>

#include "os/bits.hpp"

namespace hv::cm {
namespace {

constexpr uint32_t kCmSend = 0x01'07'02'03;  // Base version, class, class version and method.

// The layout of every message, written once for both os::BitReader and os::BitWriter.
void describe(auto& io, auto& message) {
  auto& m = message;
  io.skip(32);
  io(64, m.transaction);
  io(16, m.kind);
  io.skip(48);
  if (m.kind != Kind::kSidrRep) io(32, m.local_id);
  if (!is_request(m.kind)) io(32, m.remote_id);
  switch (m.kind) {
    case Kind::kReq:
      io.skip(32);
      io(64, m.service_id, 64, m.guid);
      io.skip(32);
      io(32, m.qkey, 24, m.qpn, 8, m.responder_resources);
      io.skip(24);
      io(8, m.initiator_depth);
      io.skip(24);
      io(5, m.receiver_timeout, 2, m.transport, 1, m.flow_control);
      io(24, m.psn, 5, m.sender_timeout, 3, m.retry_count);
      io.ones(16);  // P_Key
      io(4, m.mtu);
      io.skip(1);
      io(3, m.rnr_retry_count, 4, m.max_retries, 1, m.srq);
      io.skip(3);
      io.ones(32);  // Both LIDs
      io.bytes(m.sender_gid.bytes);
      io.bytes(m.receiver_gid.bytes);
      io(20, m.flow_label);
      io.skip(12);
      io(8, m.traffic_class, 8, m.hop_limit);
      io.skip(8);
      io(5, m.ack_timeout);
      break;
    case Kind::kMra:
      io(2, m.subject);
      io.skip(6);
      io(5, m.sender_timeout);
      break;
    case Kind::kRej:
      io(2, m.subject);
      io.skip(6);
      io(7, m.ari_length);
      io.skip(1);
      io(16, m.verdict, 64, m.guid);
      break;
    case Kind::kRep:
      io(32, m.qkey, 24, m.qpn);
      io.skip(40);
      io(24, m.psn);
      io.skip(8);
      io(8, m.responder_resources, 8, m.initiator_depth, 5, m.ack_timeout);
      io.skip(2);
      io(1, m.flow_control, 3, m.rnr_retry_count, 1, m.srq);
      io.skip(4);
      io(64, m.guid);
      break;
    case Kind::kDreq:
      io(24, m.qpn);
      break;
    case Kind::kSidrReq:
      io.ones(16);  // P_Key
      io.skip(16);
      io(64, m.service_id);
      break;
    case Kind::kSidrRep:
      io(8, m.verdict);
      io.skip(24);
      io(24, m.qpn);
      io.skip(8);
      io(64, m.service_id, 32, m.qkey);
      break;
    default:
      break;
  }
}

}  // namespace

size_t private_data_size(Kind kind) {
  constexpr std::array<uint8_t, 9> kSizes{92, 222, 148, 196, 224, 220, 224, 216, 136};
  return kSizes[static_cast<size_t>(kind) - static_cast<size_t>(Kind::kReq)];
}

Mad encode(const Message& message) {
  Mad mad{};
  os::BitWriter io(mad);
  io(32, kCmSend);
  describe(io, message);
  const size_t size = private_data_size(message.kind);
  std::ranges::copy(std::as_bytes(std::span(message.private_data).first(size)), mad.end() - size);
  return mad;
}

std::optional<Message> decode(std::span<const std::byte> mad) {
  if (mad.size() != sizeof(Mad)) return std::nullopt;
  os::BitReader io(mad);
  uint32_t header = 0;
  io(32, header);
  Message message;
  describe(io, message);
  if (header != kCmSend || message.kind < Kind::kReq || message.kind > Kind::kSidrRep) {
    return std::nullopt;
  }
  std::ranges::copy(mad.last(private_data_size(message.kind)),
                    std::as_writable_bytes(std::span(message.private_data)).begin());
  return message;
}

std::optional<IpHeader> IpHeader::of(const Message& request) {
  os::BitReader io(std::as_bytes(std::span(request.private_data)));
  IpHeader header;
  uint8_t version = 0;
  uint8_t family = 0;
  io(8, version, 4, family);
  io.skip(4);
  io(16, header.source_port);
  for (os::Address* address : {&header.source, &header.destination}) {
    io.bytes(address->bytes);
    if (family == 4) *address = os::Address::from_v4(address->v4());
  }
  if (version != 0 || (family != 4 && family != 6)) return std::nullopt;
  return header;
}

void IpHeader::write_to(Message& request) const {
  os::BitWriter io(std::as_writable_bytes(std::span(request.private_data)));
  io(8, 0, 4, destination.is_v4() ? 4 : 6, 4, 0, 16, source_port);
  for (os::Address address : {source, destination}) {
    if (destination.is_v4()) address.bytes[10] = address.bytes[11] = 0;
    io.bytes(address.bytes);
  }
}

}  // namespace hv::cm
