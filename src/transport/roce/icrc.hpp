// RoCEv2's invariant CRC (ICRC). It also covers the IP and UDP headers, which a UDP socket neither
// sets nor shows, so they are rebuilt here.
#pragma once

#include "base/limits.hpp"
#include "transport/roce/packet.hpp"

namespace hv::roce {

// A socket does not show a packet's hop limit, so GRHs and captures get this one. The ICRC leaves
// it out.
constexpr uint8_t kAssumedHopLimit = 64;

// The addresses and ports of a UDP datagram. Its destination port is always kRocePort.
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

// Writes the ICRC into the packet's last four bytes. `id` is the IPv4 id that the packet will have.
void seal(const Flow& flow, uint16_t id, std::span<std::byte> packet);
// Checks the ICRC. `id` is a guess at the IPv4 id. If the guess is wrong, a packet passes when any
// id makes its ICRC right, which leaves 16 bits of checking.
bool is_intact(const Flow& flow, uint16_t id, Bytes packet);

}  // namespace hv::roce
