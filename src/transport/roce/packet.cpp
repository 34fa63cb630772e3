#include "transport/roce/packet.hpp"

#include <cstring>

#include "os/bits.hpp"
#include "transport/rules/flush.hpp"

namespace hv::roce {
namespace {

using Kind = Packet::Kind;

enum Parts : uint8_t {
  kFirst = 1,
  kLast = 2,
  kOnly = kFirst | kLast,
  kData = 4,
  kReth = 8,
  kAeth = 16,
};

struct Operation {
  uint8_t code;  // The low five bits of the BTH's opcode.
  Kind kind;
  ibv_wr_opcode opcode;
  uint8_t parts;
};

constexpr auto kNone = IBV_WR_RDMA_WRITE;
constexpr std::array<Operation, 25> kOperations{{
    {0x00, Kind::kRequest, IBV_WR_SEND, kFirst | kData},
    {0x01, Kind::kRequest, IBV_WR_SEND, kData},
    {0x02, Kind::kRequest, IBV_WR_SEND, kLast | kData},
    {0x03, Kind::kRequest, IBV_WR_SEND_WITH_IMM, kLast | kData},
    {0x04, Kind::kRequest, IBV_WR_SEND, kOnly | kData},
    {0x05, Kind::kRequest, IBV_WR_SEND_WITH_IMM, kOnly | kData},
    {0x06, Kind::kRequest, IBV_WR_RDMA_WRITE, kFirst | kData | kReth},
    {0x07, Kind::kRequest, IBV_WR_RDMA_WRITE, kData},
    {0x08, Kind::kRequest, IBV_WR_RDMA_WRITE, kLast | kData},
    {0x09, Kind::kRequest, IBV_WR_RDMA_WRITE_WITH_IMM, kLast | kData},
    {0x0a, Kind::kRequest, IBV_WR_RDMA_WRITE, kOnly | kData | kReth},
    {0x0b, Kind::kRequest, IBV_WR_RDMA_WRITE_WITH_IMM, kOnly | kData | kReth},
    {0x0c, Kind::kRequest, IBV_WR_RDMA_READ, kOnly | kReth},
    {0x0d, Kind::kResponse, kNone, kFirst | kData | kAeth},
    {0x0e, Kind::kResponse, kNone, kData},
    {0x0f, Kind::kResponse, kNone, kLast | kData | kAeth},
    {0x10, Kind::kResponse, kNone, kOnly | kData | kAeth},
    {0x11, Kind::kAck, kNone, kOnly | kAeth},
    {0x12, Kind::kAtomicResponse, kNone, kOnly | kAeth},
    {0x13, Kind::kRequest, IBV_WR_ATOMIC_CMP_AND_SWP, kOnly},
    {0x14, Kind::kRequest, IBV_WR_ATOMIC_FETCH_AND_ADD, kOnly},
    {0x16, Kind::kRequest, IBV_WR_SEND_WITH_INV, kLast | kData},
    {0x17, Kind::kRequest, IBV_WR_SEND_WITH_INV, kOnly | kData},
    {0x1c, Kind::kRequest, newer::kWrFlush, kOnly | kReth},
    {0x1d, Kind::kRequest, IBV_WR_ATOMIC_WRITE, kOnly | kData | kReth},
}};

// The top three bits of the opcode.
struct TransportService {
  uint8_t code;
  ibv_qp_type type;
};
constexpr std::array<TransportService, 4> kServices{
    {{0x00, IBV_QPT_RC}, {0x20, IBV_QPT_UC}, {0x60, IBV_QPT_UD}, {0xa0, IBV_QPT_XRC_SEND}}};

const Operation& operation_of(const Packet& packet) {
  const int place = (packet.first ? kFirst : 0) | (packet.last ? kLast : 0);
  return *std::ranges::find_if(kOperations, [&](const Operation& operation) {
    return operation.kind == packet.kind && operation.opcode == packet.opcode &&
           (operation.parts & kOnly) == place;
  });
}

// The one description of the headers behind the BTH. `io` is as in os/bits.hpp.
void describe(auto&& io, auto& packet, const Operation& operation, auto& flush, auto& immediate) {
  if (packet.type == IBV_QPT_UD) io(32, packet.qkey), io(32, packet.source_qpn);
  if (packet.type == IBV_QPT_XRC_SEND && operation.kind == Kind::kRequest) io(32, packet.srqn);
  if (operation.opcode == newer::kWrFlush) io(32, flush);
  if (operation.parts & kReth) io(64, packet.address), io(32, packet.rkey), io(32, packet.length);
  if (is_atomic(operation.opcode)) {
    io(64, packet.address), io(32, packet.rkey), io(64, packet.swap_add), io(64, packet.compare);
  }
  if (operation.parts & kAeth) io(8, packet.syndrome), io(24, packet.msn);
  if (operation.kind == Kind::kAtomicResponse) io(64, packet.swap_add);
  if (has_immediate(operation.opcode)) io(32, immediate);
  if (operation.opcode == IBV_WR_SEND_WITH_INV) io(32, packet.immediate);
}

size_t header_size(const Packet& packet, const Operation& operation) {
  size_t size = kBthSize;
  describe([&](size_t bits, const auto&) { size += bits / 8; }, packet, operation, size, size);
  return size;
}

constexpr size_t padding(size_t payload) { return -payload % 4; }

}  // namespace

Packet request_header(const ibv_send_wr& wr, ibv_qp_type type, uint32_t length) {
  Packet header{.type = type, .opcode = wr.opcode, .length = length, .immediate = wr.imm_data};
  if (type == IBV_QPT_XRC_SEND) header.srqn = wr.qp_type.xrc.remote_srqn & kQpnMask;
  header.solicited =
      (wr.send_flags & IBV_SEND_SOLICITED) && (is_send(wr.opcode) || has_immediate(wr.opcode));
  if (wr.opcode == newer::kWrFlush) {
    const auto flush = transport::Flush::of(wr);
    header.address = flush.address;
    header.rkey = flush.rkey;
    header.length = flush.level == newer::kFlushRange ? static_cast<uint32_t>(flush.length) : 0;
    header.placement = flush.placement;
    header.level = flush.level;
  } else if (is_atomic(wr.opcode)) {
    const bool adds = wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    header.address = wr.wr.atomic.remote_addr;
    header.rkey = wr.wr.atomic.rkey;
    header.swap_add = adds ? wr.wr.atomic.compare_add : wr.wr.atomic.swap;
    header.compare = adds ? 0 : wr.wr.atomic.compare_add;
  } else if (!is_send(wr.opcode)) {
    header.address = wr.wr.rdma.remote_addr;
    header.rkey = wr.wr.rdma.rkey;
  }
  return header;
}

Packet segment_of(Packet header, uint32_t index, uint32_t count) {
  header.first = index == 0;
  header.last = index + 1 == count;
  if (header.last) return header;
  header.solicited = false;
  if (is_send(header.opcode)) header.opcode = IBV_WR_SEND;
  if (is_write(header.opcode)) header.opcode = IBV_WR_RDMA_WRITE;
  return header;
}

size_t packet_size(const Packet& packet, size_t payload) {
  return header_size(packet, operation_of(packet)) + payload + padding(payload) + kIcrcSize;
}

[[gnu::flatten]] std::byte* encode(const Packet& packet, size_t payload, std::byte* to) {
  const Operation& operation = operation_of(packet);
  os::BitWriter io({to, header_size(packet, operation)});
  io(8, operation.code | std::ranges::find(kServices, packet.type, &TransportService::type)->code);
  io(8, (packet.solicited ? 0x80 : 0) | padding(payload) << 4, 16, kDefaultPkey);
  io(32, packet.qpn & kQpnMask, 8, packet.wants_ack ? 0x80 : 0, 24, packet.psn);
  const uint32_t flush = packet.level << 4 | packet.placement;
  const uint32_t immediate = be32toh(packet.immediate);
  describe(io, packet, operation, flush, immediate);
  to += io.bytes_done();
  std::memset(to + payload, 0, padding(payload));
  return to;
}

[[gnu::flatten]] std::optional<Packet> decode(Bytes bytes) {
  if (bytes.size() < kBthSize + kIcrcSize || bytes.size() > kLongestPacket ||
      bytes.size() % 4 != 0) {
    return std::nullopt;
  }
  os::BitReader io(bytes);
  Packet packet;
  uint8_t opcode = 0;
  uint8_t flags = 0;
  uint16_t pkey = 0;
  uint8_t ack = 0;
  io(8, opcode, 8, flags, 16, pkey);
  io.skip(8);
  io(24, packet.qpn, 8, ack, 24, packet.psn);
  const auto service = std::ranges::find(kServices, opcode & 0xe0, &TransportService::code);
  // The low bits of the flags are the header's version. The P_Key of a partition's limited member
  // has its top bit clear.
  if (flags % 16 != 0 || (pkey | 0x8000) != kDefaultPkey || service == kServices.end()) {
    return std::nullopt;
  }
  packet.type = service->type;
  const bool reliable = is_reliable(packet.type);
  packet.solicited = flags & 0x80;
  packet.wants_ack = ack & 0x80;

  const auto operation = std::ranges::find(kOperations, opcode % 32, &Operation::code);
  if (operation == kOperations.end()) {
    packet.kind = Kind::kUnknownRequest;
    return reliable ? std::optional(packet) : std::nullopt;
  }
  packet.kind = operation->kind;
  packet.opcode = operation->opcode;
  packet.first = operation->parts & kFirst;
  packet.last = operation->parts & kLast;
  const bool belongs =
      packet.is_request() ? opcodes_of(packet.type) >> packet.opcode & 1 : reliable;
  const size_t overhead = header_size(packet, *operation) + (flags >> 4) % 4 + kIcrcSize;
  if (!belongs || (packet.type == IBV_QPT_UD && !(packet.first && packet.last)) ||
      bytes.size() < overhead || (!(operation->parts & kData) && bytes.size() != overhead)) {
    return std::nullopt;
  }
  uint32_t flush = 0;
  uint32_t immediate = 0;
  describe(io, packet, *operation, flush, immediate);
  packet.source_qpn &= kQpnMask;
  packet.srqn &= kQpnMask;
  packet.placement = flush % 16;
  packet.level = flush / 16 % 4;
  if (has_immediate(packet.opcode)) packet.immediate = htobe32(immediate);
  packet.payload = bytes.subspan(io.bytes_done(), bytes.size() - overhead);
  return packet;
}

}  // namespace hv::roce
