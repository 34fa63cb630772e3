#include "transport/rules/flush.hpp"

namespace hv::transport {

Fault Flush::malformed() const {
  constexpr uint8_t kBoth = newer::kFlushGlobal | newer::kFlushPersistent;
  if (placement == 0 || placement > kBoth) return {Reason::kBadValue, "type", placement, kBoth};
  if (level > newer::kFlushRegion) return {Reason::kBadValue, "level", level, newer::kFlushRegion};
  if (level == newer::kFlushRange && length > UINT32_MAX) {
    return {Reason::kBadLength, "longest", length, UINT32_MAX};
  }
  return {};
}

Nak Flush::resolve(shm::SegmentHeader& target, uint32_t pd, os::Range& bytes) const {
  if (const Fault fault = malformed()) return invalid_request(fault);
  const uint32_t access = mr::KeyEntry::kLive |
                          (placement & newer::kFlushGlobal ? newer::kAccessFlushGlobal : 0) |
                          (persistent() ? newer::kAccessFlushPersistent : 0);
  uint64_t start = address;
  uint64_t size = length;
  if (const mr::KeyEntry* region = target.keys.find(rkey); region && level == newer::kFlushRegion) {
    start = region->iova;
    size = region->length;
  }
  mr::Extent extent{};
  if (const Fault fault = target.keys.resolve(rkey, {true, pd, access}, start, size, extent)) {
    return access_error(fault);
  }
  bytes = {extent.address, extent.address + size};
  return {};
}

Nak sync_error(int error) {
  const Fault fault{Reason::kSystemCall, "msync", static_cast<uint64_t>(error)};
  return {fault, IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL};
}

}  // namespace hv::transport
