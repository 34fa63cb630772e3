// A send queue: selective signaling, and direct push.
#pragma once

#include "os/atomic.hpp"
#include "queue/request_store.hpp"

namespace hv::queue {

// In shared memory, so that tools can show how full a queue is.
struct SendCounters {
  os::Relaxed<uint32_t> posted;
  os::Relaxed<uint32_t> retired;
  os::Relaxed<uint32_t> signaled;  // The count of the last request that is.
};

// Requests are counted three times: when posted, when finished, and when retired. The caller
// serializes all calls but retire(), which comes from the holder of the CQ's lock.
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

  // Selective signaling: a slot is freed only by polling the completion of its request or of a
  // later one. `count` is what `run` was given for that request.
  void retire(uint32_t count) { counters_.retired = count; }

  // Direct push: with nothing waiting ahead, the request runs here, from the caller's memory.
  // `run(wr, count)` returns false if it must wait; it is then stored. Either way it holds a slot.
  template <class Run>
  void post(const ibv_send_wr& wr, Run run) {
    if (waiting() || !run(wr, posted() + 1)) [[unlikely]]
      store_.store((oldest_ + waiting_++) % depth_, wr);
    counters_.posted.add();
  }

  // For a request that the caller has run itself, with nothing waiting. Returns its count.
  uint32_t count_done() {
    const uint32_t count = posted() + 1;
    counters_.posted = count;
    return count;
  }

  // The doorbell: runs waiting requests in order, until one must wait on.
  template <class Run>
  void ring(Run run) {
    while (waiting() && run(store_.request(oldest_), finished() + 1)) {
      --waiting_;
      oldest_ = (oldest_ + 1) % depth_;
    }
  }

  // For a link that has several requests under way: the nth that waits, or null.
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
  // Relaxed: a slot is out of use once its request is finished, so these are only counts.
  [[nodiscard]] uint32_t used() const { return counters_.posted - counters_.retired; }

  RequestStore store_;
  SendCounters& counters_;
  uint32_t depth_;
  uint32_t waiting_ = 0;
  uint32_t oldest_ = 0;  // Where the first waiting request is stored.
};

}  // namespace hv::queue
