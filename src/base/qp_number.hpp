// A QP number is a block, which one process of the host holds, and an index in that block.
#pragma once

#include <cstdint>

namespace hv {

constexpr unsigned kQpIndexBits = 14;
constexpr uint32_t kMaxQp = 1 << kQpIndexBits;
constexpr uint32_t kQpnMask = (1 << 24) - 1;
constexpr uint32_t block_of(uint32_t qpn) { return (qpn & kQpnMask) >> kQpIndexBits; }
constexpr uint16_t index_of(uint32_t qpn) { return qpn % kMaxQp; }
// Processes hold the blocks from 1 to this. The first block has QPs 0 and 1, and the last the
// multicast QP.
constexpr uint32_t kBlocks = block_of(kQpnMask) - 1;

}  // namespace hv
