// What rdma-core has added since version 44, the oldest that we build against.
#pragma once

#include <infiniband/verbs.h>

#include <cstddef>

namespace hv::newer {

constexpr auto kWrFlush = static_cast<ibv_wr_opcode>(14);
constexpr auto kWcFlush = static_cast<ibv_wc_opcode>(8);
constexpr uint64_t kQpExWithFlush = 1 << 11;

constexpr unsigned kAccessFlushGlobal = 1 << 8;
constexpr unsigned kAccessFlushPersistent = 1 << 9;

// In device_cap_flags_ex.
constexpr uint64_t kDeviceFlushGlobal = uint64_t{1} << 38;
constexpr uint64_t kDeviceFlushPersistent = uint64_t{1} << 39;
constexpr uint64_t kDeviceAtomicWrite = uint64_t{1} << 40;

// Among a transport's ODP capabilities.
constexpr uint32_t kOdpFlush = 1 << 6;
constexpr uint32_t kOdpAtomicWrite = 1 << 7;

// A flush's placement types, and its levels.
constexpr uint8_t kFlushGlobal = 1;
constexpr uint8_t kFlushPersistent = 2;
constexpr uint8_t kFlushRange = 0;
constexpr uint8_t kFlushRegion = 1;

using WrFlush = void (*)(ibv_qp_ex* qp, uint32_t rkey, uint64_t address, size_t length,
                         uint8_t placement, uint8_t level);

// Only a QP that was made with kQpExWithFlush has this slot.
inline WrFlush& wr_flush(ibv_qp_ex* qp) {
  constexpr size_t kOffset = offsetof(ibv_qp_ex, wr_atomic_write) + sizeof(void*);
  return *reinterpret_cast<WrFlush*>(reinterpret_cast<std::byte*>(qp) + kOffset);
}

}  // namespace hv::newer
