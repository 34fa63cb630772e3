// A send queue: selective signaling, and direct push.
#pragma once

#include "os/atomic.hpp"
#include "queue/request_store.hpp"

namespace hv::queue {

// In shared memory, for tools that show how full a queue is.
struct SendCounters {
  os::Relaxed<uint32_t> posted;
  os::Relaxed<uint32_t> retired;
  os::Relaxed<uint32_t> signaled;  // The count of the last request that is.
};

// Requests are counted three times: when posted, when finished, and when retired. The caller
// serializes all calls but retire(), which comes from the holder of the CQ's lock.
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
  void retire(uint32_t count) {
    retired_ = count;
    shown_.retired = count;
  }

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

  // For a request that the caller has run itself, with nothing waiting.
  void count_done() { shown_.posted = finished_ = ++posted_; }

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
    posted_ = finished_ = oldest_ = 0;
    retire(0);
    shown_.posted = 0;
    shown_.signaled = 0;
  }

 private:
  RequestStore store_;
  SendCounters& shown_;
  uint32_t depth_;
  uint32_t posted_ = 0;
  uint32_t finished_ = 0;
  os::Relaxed<uint32_t>
      retired_;          // Only a count: a slot is out of use once its request is finished.
  uint32_t oldest_ = 0;  // Where the first waiting request is stored.
};

}  // namespace hv::queue
