// Congestion control for all the QPs that send to one socket: one cwnd, one RTO, and a queue in
// which they wait for their turns. A read counts as the packets of its response.
//
// Sockets and Ethernet drop what they cannot hold, so the cwnd follows TCP's: slow start, then
// additive increase. It does no I/O and reads no clock. Thread-safe.
#pragma once

#include <atomic>
#include <list>

#include "os/atomic.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

class Congestion {
 public:
  // One QP's part in the cwnd.
  class Share {
   public:
    Share() = default;
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    // The QP is first in the queue, and there is room. It must call request() or settle().
    virtual void take_turn() = 0;

   protected:
    ~Share() = default;

   private:
    friend class Congestion;
    [[nodiscard]] bool queued() const { return unqueued_.empty(); }

    uint32_t charged_ = 0;
    std::list<Share*> unqueued_{this};  // Keeps its node, so that queueing allocates nothing.
    std::list<Share*>::iterator node_ = unqueued_.begin();
  };

  // How many of a process's cwnds have packets in flight. Relaxed: only a count.
  using BusyCount = std::atomic<uint32_t>;

  // In packets: the most in flight towards one socket; and to all together, since their ACKs and
  // read responses meet in ours.
  static constexpr uint32_t kLargestCwnd = 512;
  static constexpr uint32_t kAllCwnds = 1024;
  static constexpr os::Duration kLongestRto = std::chrono::milliseconds(500);

  explicit Congestion(BusyCount& busy) : busy_(busy) {}

  // Returns how many more packets a QP may send. If none, it waits in the queue.
  uint32_t request(Share& share, uint32_t in_flight, os::Instant now);
  // After a QP has sent what it can. Unless it is `blocked` by the cwnd, it leaves the queue.
  void settle(Share& share, uint32_t in_flight, bool blocked);
  // Gives turns while there is room. Call it after whatever may have made some, with no lock of a
  // QP, and while no QP can be destroyed.
  void run_queue();

  void acknowledged(uint32_t packets);
  // The round trip of a packet that was sent only once.
  void measured(os::Duration sample);
  // These two are about a QP that last sent at `sent`.
  void lost(os::Instant sent, os::Instant now);
  void timed_out(os::Instant sent, os::Instant now);
  void answered() { unanswered_since_ = os::kNever; }

  // Before any backoff.
  [[nodiscard]] os::Duration rto() const;
  // Since when QPs have sent and none has had an answer; or kNever.
  [[nodiscard]] os::Instant unanswered_since() const { return unanswered_since_; }

 private:
  [[nodiscard]] uint32_t smallest() const;
  [[nodiscard]] uint32_t allowance() const;
  void charge(Share& share, uint32_t in_flight);
  void dequeue(Share& share);
  Share* next_turn();

  BusyCount& busy_;
  os::Relaxed<os::Instant> unanswered_since_{os::kNever};
  os::Relaxed<os::Duration> round_trip_;  // Written under the lock.

  os::SpinLock lock_;  // Comes after all others. Guards what follows.
  uint32_t cwnd_ = 32;
  uint32_t threshold_ = 96;  // Where slow start ends.
  uint32_t credit_ = 0;      // Packets acknowledged since the last additive increase.
  uint32_t in_flight_ = 0;
  os::Instant reduced_at_;  // What was sent until then does not reduce the cwnd again.
  std::list<Share*> queue_;
};

}  // namespace hv::roce
