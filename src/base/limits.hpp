// The device's limits, and the constants of its port.
#pragma once

#include <infiniband/verbs.h>

#include "base/qp_number.hpp"

namespace hv {

constexpr uint32_t kMulticastQpn = kQpnMask;
constexpr uint32_t kPsnMask = (1 << 24) - 1;

constexpr uint32_t kMaxDevices = 16;
constexpr uint32_t kMaxSge = 32;
constexpr uint32_t kMaxDepth = 1 << 15;
constexpr uint32_t kMaxCq = 1 << 16;
constexpr uint32_t kMaxSrq = 1 << 16;
constexpr uint32_t kMaxPd = 1 << 20;
constexpr uint32_t kMaxAh = 1 << 20;
constexpr uint32_t kMaxAttachments = 1024;
constexpr uint32_t kMaxInline = 1024;
// As many as Soft-RoCE has: perftest asks its own device for the depth that its peer offers.
constexpr uint32_t kMaxRdAtomic = 128;
constexpr uint32_t kMaxMessage = 1U << 31;
constexpr uint64_t kMaxRegionSize = uint64_t{1} << 47;
constexpr uint64_t kMaxDeviceMemory = 16 << 20;
constexpr uint32_t kCompVectors = 1;
// Locally administered, so it is no maker's.
constexpr uint32_t kVendorId = 0x026876;

constexpr uint16_t kRocePort = 4791;  // The UDP port of RoCEv2.
constexpr uint8_t kPort = 1;
constexpr uint16_t kDefaultPkey = 0xffff;
constexpr uint32_t kGids = 32;
constexpr ibv_mtu kLargestMtu = IBV_MTU_4096;
constexpr unsigned mtu_bits(unsigned mtu) { return 7 + mtu % 8; }
constexpr uint32_t mtu_bytes(unsigned mtu) { return 1U << mtu_bits(mtu); }
// The ibv_mtu of a QP's packets. A UD QP has no path_mtu.
constexpr uint8_t packet_mtu(ibv_qp_type type, const ibv_qp_attr& attr) {
  return static_cast<uint8_t>(type == IBV_QPT_UD ? kLargestMtu : attr.path_mtu);
}

}  // namespace hv
