#include "transport/roce/icrc.hpp"

#include <netinet/in.h>

#include <cstring>

#include "transport/roce/crc32.hpp"

namespace hv::roce {
namespace {

using crc32::product;

constexpr size_t kUdpSize = 8;

uint32_t icrc(const Flow& flow, uint16_t id, Bytes packet) {
  // Eight bytes of ones, and then the headers, with ones for the fields that routers change.
  const OuterHeaders envelope(flow, packet.size(), id);
  std::array<uint8_t, 8 + sizeof envelope.data + kBthSize> front;
  std::fill_n(front.begin(), 8, 0xff);
  uint8_t* ip = &front[8];
  uint8_t* bth = std::copy_n(envelope.data.begin(), envelope.size, ip);
  std::memcpy(bth, packet.data(), kBthSize);
  if (flow.destination.is_v4()) {
    ip[1] = ip[8] = ip[10] = ip[11] = 0xff;
  } else {
    ip[0] |= 0x0f;
    ip[1] = ip[2] = ip[3] = ip[7] = 0xff;
  }
  bth[-2] = bth[-1] = bth[4] = 0xff;
  const uint32_t crc = crc32::extend(0, std::as_bytes(std::span(front.data(), bth + kBthSize)));
  return crc32::extend(crc, packet.subspan(kBthSize, packet.size() - kBthSize - kIcrcSize));
}

// Entry n undoes the passing of 2^n bytes through the CRC.
constexpr auto kRewinds = [] {
  constexpr uint32_t kInverseOfX = crc32::kPolynomial << 1 | 1;
  std::array<uint32_t, 13> powers{crc32::kOne};
  for (int bit = 0; bit < 8; ++bit) powers[0] = product(powers[0], kInverseOfX);
  for (size_t n = 1; n < powers.size(); ++n) powers[n] = product(powers[n - 1], powers[n - 1]);
  return powers;
}();

}  // namespace

OuterHeaders::OuterHeaders(const Flow& flow, size_t packet_size, uint16_t id)
    : size(flow.destination.is_v4() ? 20 + kUdpSize : 40 + kUdpSize) {
  const auto put = [&](size_t at, size_t value) {
    data[at] = static_cast<uint8_t>(value >> 8);
    data[at + 1] = static_cast<uint8_t>(value);
  };
  if (flow.destination.is_v4()) {
    put(0, 0x4500 | flow.traffic_class), put(2, size + packet_size), put(4, id), put(6, 0x4000);
    put(8, kAssumedHopLimit << 8 | IPPROTO_UDP);
    std::copy_n(&flow.source.bytes[12], 4, &data[12]);
    std::copy_n(&flow.destination.bytes[12], 4, &data[16]);
  } else {
    put(0, 0x6000 | flow.traffic_class << 4), put(4, kUdpSize + packet_size),
        put(6, IPPROTO_UDP << 8 | kAssumedHopLimit);
    std::ranges::copy(flow.source.bytes, &data[8]);
    std::ranges::copy(flow.destination.bytes, &data[24]);
  }
  put(size - 8, flow.source_port), put(size - 6, kRocePort), put(size - 4, kUdpSize + packet_size);
}

void seal(const Flow& flow, uint16_t id, std::span<std::byte> packet) {
  const uint32_t crc = htole32(icrc(flow, id, packet));
  std::memcpy(packet.last(kIcrcSize).data(), &crc, kIcrcSize);
}

bool is_intact(const Flow& flow, uint16_t id, Bytes packet) {
  uint32_t sent = 0;
  std::memcpy(&sent, packet.last(kIcrcSize).data(), kIcrcSize);
  uint32_t difference = le32toh(sent) ^ icrc(flow, id, packet);
  if (difference == 0 || !flow.destination.is_v4()) return difference == 0;
  // A CRC is linear. Run backwards to the id, a difference that another id made fits in its place.
  const size_t from_id = 16 + kUdpSize + packet.size() - kIcrcSize;
  for (size_t n = 0; n < kRewinds.size(); ++n) {
    if (from_id >> n & 1) difference = product(difference, kRewinds[n]);
  }
  return difference <= UINT16_MAX;
}

}  // namespace hv::roce
