// The ring through which one requester has a target move the target's own bytes.
//
// The requester posts requests with rising sequence numbers, and whichever thread of the target is
// attending executes them in order. The requester can take back those that are not done, and use a
// system call instead: it raises the guard's word, and waits until no thread is serving or the
// target is stopped. tests/model checks this protocol.
#pragma once

#include "os/guarded_copy.hpp"
#include "shm/hazard.hpp"

namespace hv::shm {

constexpr size_t kInlineBytes = 32;

// A small request costs this one cache line.
struct alignas(64) RingRequest {
  std::atomic<uint64_t> sequence;
  os::Relaxed<uint64_t> iova;
  os::Relaxed<uint32_t> length;
  os::Relaxed<uint32_t> key;
  os::Relaxed<uint32_t> pd;
  os::Relaxed<uint16_t> qp_tag;
  os::Relaxed<uint8_t> opcode;  // An ibv_wr_opcode. A send stands for a write to a receive's SGE.
  os::Relaxed<uint8_t> unit;    // Where its bytes are in `data`; or 0 if they are inline.
  std::array<std::byte, kInlineBytes> bytes;  // An atomic has its two operands here.
};
static_assert(sizeof(RingRequest) == 64);

struct RequestRing {
  static constexpr size_t kUnit = 512;
  static constexpr size_t kUnits = 256;
  static constexpr size_t kLongestRequest = 8192;

  RingRequest& request(uint64_t sequence) { return requests[sequence % kMaxPieces]; }
  // Relaxed: only a hint, for a thread that then serves.
  [[nodiscard]] bool has_requests() {
    const uint64_t last = served;
    return request(last + 1).sequence.load(std::memory_order_relaxed) > last;
  }

  // The requester writes this, seldom: the last request that it has taken back.
  alignas(os::kCacheLinePair) os::CopyGuard guard;

  // The target writes these, and the requester reads them only to take requests back.
  alignas(os::kCacheLinePair) std::atomic<uint32_t> serving;
  os::Relaxed<uint64_t> served;    // The last request that it has executed or passed over.
  std::atomic<uint64_t> executed;  // The last that succeeded.
  os::CopyReceipt receipt;         // For a copy that has landed, and is not yet counted there.

  // The target's answer: `executed`, once it finds no more to do; and the last request that failed.
  // Those behind a failure are passed over until it has been taken back.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> done;
  std::atomic<uint64_t> failed;
  os::Relaxed<int32_t> error;
  std::array<std::byte, kInlineBytes> result;  // Of an inline read, or an atomic.

  alignas(os::kCacheLinePair) std::array<RingRequest, kMaxPieces> requests;
  // A request that begins in the last unit still ends inside this.
  alignas(os::kCacheLinePair) std::array<std::byte, kUnits * kUnit + kLongestRequest> data;
};

}  // namespace hv::shm
