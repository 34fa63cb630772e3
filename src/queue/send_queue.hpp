// The slots of a send queue, with selective signaling and direct push.
#pragma once

#include <cassert>
#include "os/atomic.hpp"
#include "queue/request_store.hpp"

namespace hv::queue {

// A send queue's counts of WRs. They are in the segment, so that tools can show how full the queue
// is.
struct SendCounters {
  os::Relaxed<uint32_t> posted;
  os::Relaxed<uint32_t> retired;
  os::Relaxed<uint32_t> signaled;  // The count of the last WR that was signaled.
};

// A WR is *posted*, then *finished* when it has been executed, and *retired* when the poll of a
// completion frees its slot. The send lock guards this class, but for retire(), whose caller holds
// the CQ's lock.
class SendQueue {
 public:
  SendQueue(const ibv_qp_cap& cap, bool datagram, SendCounters& counters,
            const Allocator& allocator = allocate)
      : store_(cap, datagram, allocator), counters_(counters), depth_(cap.max_send_wr) {
    clear();
  }

  [[nodiscard]] uint32_t room() const { return depth_ - std::min(used(), depth_); }
  [[nodiscard]] bool is_full() const { return used() >= depth_; }
  [[nodiscard]] uint32_t posted() const { return counters_.posted; }
  [[nodiscard]] uint32_t finished() const { return posted() - waiting_; }
  [[nodiscard]] bool waiting() const { return waiting_ != 0; }

  // Selective signaling: a slot is freed only by polling the completion of its WR or of a later WR.
  // `count` is what `run` was given for the WR that is polled.
  void retire(uint32_t count) { counters_.retired = count; }

  // Direct push: with nothing waiting ahead, the WR runs here, from the caller's memory. `run(wr,
  // count)` returns false if the WR must wait, and it is then stored. Either way it holds a slot.
  template <class Run>
  void post(const ibv_send_wr& wr, Run run) {
    assert(!is_full());
    if (waiting() || !run(wr, posted() + 1)) [[unlikely]]
      store_.store((oldest_ + waiting_++) % depth_, wr);
    counters_.posted.add();
  }

  // Posts a WR that the fast path has executed, with nothing waiting. Returns the WR's count.
  uint32_t count_done() {
    assert(!waiting() && !is_full());
    const uint32_t count = posted() + 1;
    counters_.posted = count;
    return count;
  }

  // The doorbell: runs the waiting WRs in order, until one must wait again.
  template <class Run>
  void ring(Run run) {
    while (waiting() && run(store_.request(oldest_), finished() + 1)) {
      --waiting_;
      oldest_ = (oldest_ + 1) % depth_;
    }
  }

  // The nth waiting WR, or null, for a link that has several WRs in flight.
  [[nodiscard]] ibv_send_wr* waiting(uint32_t n) {
    return n < waiting_ ? &store_.request((oldest_ + n) % depth_) : nullptr;
  }

  void clear() {
    waiting_ = oldest_ = 0;
    counters_.posted = 0;
    counters_.retired = 0;
    counters_.signaled = 0;
  }

 private:
  // Relaxed: nothing reads a slot once its WR is finished, so these counts guard no data.
  [[nodiscard]] uint32_t used() const { return counters_.posted - counters_.retired; }

  RequestStore store_;
  SendCounters& counters_;
  uint32_t depth_;
  uint32_t waiting_ = 0;
  uint32_t oldest_ = 0;  // The index in `store_` of the first waiting WR.
};

}  // namespace hv::queue
