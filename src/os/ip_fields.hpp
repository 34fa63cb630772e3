// The IP header of a UDP datagram, as the GRH, the ICRC and a capture need it.
#pragma once

#include <netinet/in.h>

#include "os/address.hpp"
#include "os/bits.hpp"

namespace hv::os {

// The header has no options, and an IPv4 datagram may not be fragmented.
struct IpFields {
  static constexpr size_t kV4Size = 20;
  static constexpr size_t kV6Size = 40;

  [[nodiscard]] bool is_v4() const { return source.is_v4() && destination.is_v4(); }
  [[nodiscard]] size_t size() const { return is_v4() ? kV4Size : kV6Size; }

  // Writes size() bytes.
  void encode(std::span<std::byte> to) const {
    BitWriter io(to);
    const uint8_t version = is_v4() ? 4 : 6;
    const size_t length = payload_length + (is_v4() ? kV4Size : 0);
    describe(io, *this, version, length);
  }

  // `from` has room for the version that its first byte names. Nothing if that is not 4 or 6.
  static std::optional<IpFields> decode(std::span<const std::byte> from) {
    BitReader io(from);
    // The IPv4 layout fills in only the last four bytes of each address.
    IpFields fields{Address::from_v4(0), Address::from_v4(0)};
    uint8_t version = 0;
    size_t length = 0;
    describe(io, fields, version, length);
    fields.payload_length = static_cast<uint16_t>(length - (version == 4 ? kV4Size : 0));
    return version == 4 || version == 6 ? std::optional(fields) : std::nullopt;
  }

  // Gives an IPv4 header its right checksum (RFC 1071).
  void set_checksum() {
    if (!is_v4()) return;
    std::array<std::byte, kV6Size> header{};
    checksum = 0;
    encode(header);
    BitReader io(header);
    uint32_t sum = 0;
    for (uint16_t word = 0; io.bytes_done() < kV4Size; sum += word) io(16, word);
    sum = (sum & 0xffff) + (sum >> 16);
    checksum = static_cast<uint16_t>(~(sum + (sum >> 16)));
  }

  Address source;
  Address destination;
  uint16_t payload_length = 0;
  uint8_t traffic_class = 0;
  uint8_t hop_limit = 0;
  uint32_t flow_label = 0;  // Only in IPv6.
  uint16_t id = 0;          // These two only in IPv4.
  uint16_t checksum = 0;

 private:
  // The one description of both layouts, for a BitReader or a BitWriter.
  static void describe(auto& io, auto& fields, auto& version, auto& length) {
    uint8_t words = kV4Size / 4;
    uint8_t protocol = IPPROTO_UDP;
    uint16_t fragment = 0x4000;  // Don't Fragment.
    io(4, version);
    if (version == 4) {
      io(4, words, 8, fields.traffic_class, 16, length, 16, fields.id, 16, fragment);
      io(8, fields.hop_limit, 8, protocol, 16, fields.checksum);
      io.bytes(std::span(fields.source.bytes).last(4));
      io.bytes(std::span(fields.destination.bytes).last(4));
    } else if (version == 6) {
      io(8, fields.traffic_class, 20, fields.flow_label, 16, length, 8, protocol);
      io(8, fields.hop_limit);
      io.bytes(fields.source.bytes);
      io.bytes(fields.destination.bytes);
    }
  }
};

}  // namespace hv::os
