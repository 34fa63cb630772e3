// The rules of RDMA FLUSH. Only the MR's owner can make the sync (verbs/flush_worker.hpp).
#pragma once

#include "transport/rules/responder_rules.hpp"

namespace hv::transport {

// The fields of a FLUSH request.
struct Flush {
  // ibv_send_wr has no fields for a flush, so it borrows those of an atomic.
  static Flush of(const ibv_send_wr& wr) {
    const auto& fields = wr.wr.atomic;
    return {fields.rkey, fields.remote_addr, fields.compare_add, static_cast<uint8_t>(fields.swap),
            static_cast<uint8_t>(fields.swap >> 8)};
  }
  void put_in(ibv_send_wr& wr) const {
    wr.wr.atomic = {address, length, uint64_t{level} << 8 | placement, rkey};
  }

  [[nodiscard]] bool persistent() const { return placement & newer::kFlushPersistent; }
  // The requester checks this when it posts, and a packet's receiver again.
  [[nodiscard]] Fault malformed() const;
  // Checks the rkey, which the caller's hazard pointer shows. `bytes` gets the owner's addresses.
  Nak resolve(shm::SegmentHeader& target, uint32_t pd, os::Range& bytes) const;

  uint32_t rkey;
  uint64_t address;
  uint64_t length;
  uint8_t placement;
  uint8_t level;
};

Nak sync_error(int error);

}  // namespace hv::transport
