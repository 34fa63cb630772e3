// A QP number is a block, which one process of the host holds, and an index in that block.
#pragma once

#include <cstdint>

namespace hv {

constexpr unsigned kQpIndexBits = 14;
constexpr uint32_t kMaxQp = 1 << kQpIndexBits;
constexpr uint32_t kQpnMask = (1 << 24) - 1;
constexpr uint32_t block_of(uint32_t qpn) { return (qpn & kQpnMask) >> kQpIndexBits; }
constexpr uint16_t index_of(uint32_t qpn) { return qpn % kMaxQp; }

}  // namespace hv
