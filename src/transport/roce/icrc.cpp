#include "transport/roce/icrc.hpp"

#include <cstring>

#include "os/ip_fields.hpp"
#include "transport/roce/crc32.hpp"

namespace hv::roce {
namespace {

using crc32::product;

constexpr size_t kUdpSize = 8;

os::IpFields ip_fields(const Flow& flow, size_t packet_size, uint16_t id) {
  return {.source = flow.source,
          .destination = flow.destination,
          .payload_length = static_cast<uint16_t>(kUdpSize + packet_size),
          .traffic_class = flow.traffic_class,
          .hop_limit = kAssumedHopLimit,
          .id = id};
}

// Writes the IP and UDP headers, and returns their size.
size_t encode_outer(const os::IpFields& ip, uint16_t source_port, uint16_t udp_checksum,
                    std::span<std::byte> to) {
  ip.encode(to);
  os::BitWriter udp(to.subspan(ip.size()));
  udp(16, source_port, 16, kRocePort, 16, ip.payload_length, 16, udp_checksum);
  return ip.size() + kUdpSize;
}

// The CRC is over eight bytes of ones and all the headers, with ones for the fields that routers
// may change, and then the payload.
[[gnu::flatten]] uint32_t icrc(const Flow& flow, uint16_t id, Bytes packet) {
  constexpr size_t kOnes = 8;
  constexpr size_t kCongestionByte = 4;  // Of the BTH: FECN, BECN and reserved bits.
  os::IpFields ip = ip_fields(flow, packet.size(), id);
  ip.traffic_class = ip.hop_limit = UINT8_MAX;
  ip.flow_label = UINT32_MAX;
  ip.checksum = UINT16_MAX;
  std::array<std::byte, kOnes + sizeof(OuterHeaders::data) + kBthSize> front;
  std::fill_n(front.begin(), kOnes, std::byte{UINT8_MAX});
  const size_t bth =
      kOnes + encode_outer(ip, flow.source_port, UINT16_MAX, std::span(front).subspan(kOnes));
  std::memcpy(&front[bth], packet.data(), kBthSize);
  front[bth + kCongestionByte] = std::byte{UINT8_MAX};
  const uint32_t crc = crc32::extend(0, std::span(front).first(bth + kBthSize));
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

OuterHeaders::OuterHeaders(const Flow& flow, size_t packet_size, uint16_t id) {
  os::IpFields ip = ip_fields(flow, packet_size, id);
  ip.set_checksum();
  size = encode_outer(ip, flow.source_port, 0, data);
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
  // A CRC is linear. If only the id was wrong, the difference between the two CRCs, run backwards
  // to the id's place, fits in the id's 16 bits.
  const size_t from_id = 16 + kUdpSize + packet.size() - kIcrcSize;
  for (size_t n = 0; n < kRewinds.size(); ++n) {
    if (from_id >> n & 1) difference = product(difference, kRewinds[n]);
  }
  return difference <= UINT16_MAX;
}

}  // namespace hv::roce
