// The ring through which one requester has a target move the target's own bytes.
//
// The requester posts requests with rising sequence numbers, and whichever thread of the target is
// attending executes them in order. The requester can take back the requests that are not done, and
// use a system call instead: it raises the guard's word, and waits until no thread is serving or
// the target is stopped. tests/model checks this protocol.
#pragma once

#include "os/guarded_copy.hpp"
#include "shm/hazard.hpp"

namespace hv::shm {

constexpr size_t kInlineBytes = 32;

// One request. Up to kInlineBytes of data travel in this same cache line.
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

// In the target's segment. RingClient is the requester's end, and RingServer the target's.
struct RequestRing {
  static constexpr size_t kUnit = 512;
  static constexpr size_t kUnits = 256;
  static constexpr size_t kLongestRequest = 8192;

  RingRequest& request(uint64_t sequence) { return requests[sequence % kMaxPieces]; }
  // Relaxed: a thread that sees true goes on to serve, and then loads the sequence with acquire.
  [[nodiscard]] bool has_requests() {
    const uint64_t last = served;
    return request(last + 1).sequence.load(std::memory_order_relaxed) > last;
  }

  // The guard's word is the sequence number of the last request that was taken back. Only the
  // requester writes it, and seldom.
  alignas(os::kCacheLinePair) os::CopyGuard guard;

  // The target's progress. The requester reads this cache line only to take requests back.
  alignas(os::kCacheLinePair) std::atomic<uint32_t> serving;
  os::Relaxed<uint64_t> served;    // The last request that was executed or skipped.
  std::atomic<uint64_t> executed;  // The last request that succeeded.
  os::CopyReceipt receipt;         // Shows a copy that has landed, but is not yet in `executed`.

  // The target's answer, on which the requester spins. `done` is set to `executed` once the ring is
  // empty. `failed` is the last request that failed: the requests behind it are skipped until the
  // requester has taken them back.
  alignas(os::kCacheLinePair) std::atomic<uint64_t> done;
  std::atomic<uint64_t> failed;
  os::Relaxed<int32_t> error;
  std::array<std::byte, kInlineBytes> result;  // Of an inline read, or an atomic.

  alignas(os::kCacheLinePair) std::array<RingRequest, kMaxPieces> requests;
  // Longer by one request, so that a request which begins in the last unit need not wrap.
  alignas(os::kCacheLinePair) std::array<std::byte, kUnits * kUnit + kLongestRequest> data;
};

}  // namespace hv::shm
