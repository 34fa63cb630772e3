// The invariant CRC. It covers the IP and UDP headers too, which a UDP socket neither sets nor
// sees.
#pragma once

#include "base/limits.hpp"
#include "transport/roce/packet.hpp"

namespace hv::roce {

// Stands for a packet's hop limit, which the ICRC leaves out.
constexpr uint8_t kAssumedHopLimit = 64;

// Where a datagram goes. Its destination port is always kRocePort.
struct Flow {
  os::Address source;
  os::Address destination;
  uint16_t source_port = kRocePort;
  uint8_t traffic_class = 0;

  bool operator==(const Flow&) const = default;
};

// The IP and UDP headers that the kernel puts before a packet of this size. An unconnected socket
// that may not fragment sends the IPv4 id 0, and numbers the segments of one send from there.
struct OuterHeaders {
  OuterHeaders(const Flow& flow, size_t packet_size, uint16_t id);
  [[nodiscard]] Bytes bytes() const { return std::span(data).first(size); }

  std::array<std::byte, 48> data{};
  size_t size = 0;
};

// Fills in the last four bytes.
void seal(const Flow& flow, uint16_t id, std::span<std::byte> packet);
// `id` is a guess. If that fails, any IPv4 id will do, which leaves 16 bits of checking.
bool is_intact(const Flow& flow, uint16_t id, Bytes packet);

}  // namespace hv::roce
