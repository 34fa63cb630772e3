// Reads the captures in tests/data/captures. The build names that folder in HOSTVERBS_CAPTURES.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <fstream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace hv::test {

// From the IP header on.
using Packet = std::vector<std::byte>;

// Takes a name such as "rc-send". It knows only pcap files of Ethernet, in the host's byte order.
inline std::vector<Packet> read_capture(const std::string& name) {
  constexpr uint32_t kMagic = 0xa1b2c3d4;
  constexpr uint32_t kEthernet = 1;
  constexpr uint32_t kEthernetHeader = 14;
  const std::string path = HOSTVERBS_CAPTURES "/" + name + ".pcap";
  std::ifstream file(path, std::ios::binary);
  const auto read = [&](auto& into) {
    const auto size = static_cast<std::streamsize>(std::span(into).size_bytes());
    return static_cast<bool>(file.read(reinterpret_cast<char*>(into.data()), size));
  };

  std::array<uint32_t, 6> header{};
  if (!read(header) || header[0] != kMagic || header[5] != kEthernet) {
    throw std::runtime_error(path + " is no pcap file of Ethernet");
  }
  std::vector<Packet> packets;
  // A record begins with seconds, microseconds, the bytes kept and the bytes seen.
  for (std::array<uint32_t, 4> record{}; read(record);) {
    if (record[2] <= kEthernetHeader || !file.ignore(kEthernetHeader) ||
        !read(packets.emplace_back(record[2] - kEthernetHeader))) {
      throw std::runtime_error(path + " is cut short");
    }
  }
  return packets;
}

inline std::vector<Packet> all_captured() {
  std::vector<Packet> all;
  for (const char* name : {"rc-send", "rc-send-multi", "rc-write", "rc-read", "rc-fetch-add",
                           "rc-cmp-swap", "rc-immediate", "rc-rnr-nak", "uc-send", "ud-send",
                           "cm-connect", "cm-connect-ipv6", "cm-reject", "cm-sidr"}) {
    for (Packet& packet : read_capture(name)) all.push_back(std::move(packet));
  }
  return all;
}

// From the BTH to the ICRC.
inline std::span<const std::byte> udp_payload(const Packet& packet) {
  const auto first = static_cast<size_t>(packet.at(0));
  return std::span(packet).subspan((first >> 4 == 6 ? 40 : first % 16 * 4) + 8);
}

}  // namespace hv::test
