// A send queue: selective signaling, and direct push.
#pragma once

#include <infiniband/verbs.h>

#include <functional>
#include <memory>

#include "os/address.hpp"
#include "os/atomic.hpp"

namespace hv::queue {

// What an address handle says. A waiting request has a copy, since the handle may go first.
struct AddressVector : ibv_ah {
  os::Address source;
  os::Address destination;
  uint32_t flow_label;
  uint8_t hop_limit;
  uint8_t traffic_class;
  bool global;  // It has a GRH.
  bool by_wire;
};

inline uint64_t total_length(const ibv_send_wr& wr) {
  uint64_t length = 0;
  for (int i = 0; i < wr.num_sge; ++i) length += wr.sg_list[i].length;
  return length;
}

// The flag means nothing on a request that has no data to send.
inline bool is_inline(const ibv_send_wr& wr) {
  return (wr.send_flags & IBV_SEND_INLINE) &&
         (wr.opcode < IBV_WR_RDMA_READ || wr.opcode == IBV_WR_SEND_WITH_INV ||
          wr.opcode == IBV_WR_ATOMIC_WRITE);
}

using Allocation = std::unique_ptr<std::byte[], std::function<void(std::byte*)>>;
using Allocator = std::function<Allocation(size_t)>;
Allocation allocate(size_t size);

// Room for requests that outlive the call that made them.
class RequestStore {
 public:
  explicit RequestStore(const ibv_qp_cap& cap, bool datagram = false,
                        const Allocator& allocator = allocate);

  ibv_send_wr& request(uint32_t index) {
    return *reinterpret_cast<ibv_send_wr*>(&bytes_[index * stride_]);
  }
  // Room for the SGEs; or for one, which points at inline_data().
  ibv_sge* sges(uint32_t index) {
    return reinterpret_cast<ibv_sge*>(&bytes_[index * stride_ + sges_offset_]);
  }
  std::byte* inline_data(uint32_t index) { return reinterpret_cast<std::byte*>(sges(index) + 1); }

  // Copies a request that fits the capacities, with everything that it points to.
  void store(uint32_t index, const ibv_send_wr& wr);

 private:
  // Behind a request are copies of the objects that it names, which may go first: a datagram's
  // AddressVector, and then its SGEs; or, for a bind, which has no SGEs, these.
  struct Bound {
    ibv_mw mw;
    ibv_mr mr;
  };

  bool datagram_;
  size_t sges_offset_;
  size_t stride_;
  Allocation bytes_;
};

// In shared memory, for tools that show how full a queue is.
struct SendCounters {
  os::Relaxed<uint32_t> posted;
  os::Relaxed<uint32_t> retired;
  os::Relaxed<uint32_t> signaled;  // The count of the last request that is.
};

// Requests are counted three times: when posted, when finished, and when retired. The caller
// serializes all calls.
class SendQueue {
 public:
  SendQueue(const ibv_qp_cap& cap, bool datagram, SendCounters& shown,
            const Allocator& allocator = allocate)
      : store_(cap, datagram, allocator), shown_(shown), depth_(cap.max_send_wr) {
    clear();
  }

  [[nodiscard]] uint32_t room() const { return depth_ - (posted_ - retired_); }
  [[nodiscard]] uint32_t posted() const { return posted_; }
  [[nodiscard]] uint32_t finished() const { return finished_; }
  [[nodiscard]] bool waiting() const { return finished_ != posted_; }

  // Selective signaling: a slot is freed only by polling the completion of its request or of a
  // later one. `count` is what `run` was given for that request.
  void retire(uint32_t count) { shown_.retired = retired_ = count; }

  // Direct push: with nothing waiting ahead, the request runs here, from the caller's memory.
  // `run(wr, count)` returns false if it must wait; it is then stored. Either way it holds a slot.
  template <class Run>
  void post(const ibv_send_wr& wr, Run run) {
    if (!waiting() && run(wr, posted_ + 1)) [[likely]] {
      ++finished_;
    } else {
      store_.store((oldest_ + posted_ - finished_) % depth_, wr);
    }
    shown_.posted = ++posted_;
  }

  // For requests that the caller has run itself, with nothing waiting.
  void count_done(uint32_t requests) { shown_.posted = finished_ = posted_ += requests; }

  // The doorbell: runs waiting requests in order, until one must wait on.
  template <class Run>
  void ring(Run run) {
    while (waiting() && run(store_.request(oldest_), finished_ + 1)) {
      ++finished_;
      oldest_ = (oldest_ + 1) % depth_;
    }
  }

  // For a link that has several requests under way: the nth that waits, or null.
  [[nodiscard]] ibv_send_wr* waiting(uint32_t n) {
    return n < posted_ - finished_ ? &store_.request((oldest_ + n) % depth_) : nullptr;
  }

  void clear() {
    posted_ = finished_ = retired_ = oldest_ = 0;
    shown_.posted = 0;
    shown_.retired = 0;
    shown_.signaled = 0;
  }

 private:
  RequestStore store_;
  SendCounters& shown_;
  uint32_t depth_;
  uint32_t posted_ = 0;
  uint32_t finished_ = 0;
  uint32_t retired_ = 0;
  uint32_t oldest_ = 0;  // Where the first waiting request is stored.
};

}  // namespace hv::queue
