// Congestion control for all the QPs that send to one peer socket: one cwnd, one RTO, and a queue
// in which the QPs wait for their turns. An RDMA READ counts as the packets of its response.
//
// Sockets and Ethernet drop what they cannot hold, so the cwnd follows TCP's: slow start, then
// additive increase. A QP whose peer QP may be gone or not ready sends single packets, called
// probes. Probes have their own lane, which is a queue and an allowance, so that no other QP waits
// for them.
#pragma once

#include <atomic>
#include <map>

#include "os/atomic.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

// The cwnd towards one socket. It does no I/O and reads no clock. Thread-safe: `lock_` guards it.
class Congestion {
 public:
  class Share;

 private:
  // The probes' queue is ordered by Share::progress_at_, latest first. The other queue is in order
  // of arrival.
  using Queue = std::multimap<os::Instant, Share*, std::greater<>>;

  struct Lane {
    Queue queue;
    uint32_t in_flight = 0;
    os::Relaxed<os::Instant> unanswered_since{os::kNever};
  };

 public:
  // One QP's part in the cwnd. Congestion::lock_ guards its fields, except for `probing_`.
  class Share {
   public:
    Share();
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    // Called when the QP is first in its queue and there is room. The QP must then call request()
    // or settle().
    virtual void take_turn() = 0;

    // True while the QP may have only a probe in flight. Probing ends when a packet of the QP is
    // acknowledged.
    [[nodiscard]] bool probing() const { return probing_; }
    void start_probing() { probing_ = true; }

   protected:
    ~Share() = default;

   private:
    friend class Congestion;
    [[nodiscard]] bool queued() const { return spare_.empty(); }

    os::Relaxed<bool> probing_{false};
    Lane* lane_ = nullptr;  // The lane in which the QP is charged and queued.
    uint32_t charged_ = 0;
    // When the QP last made progress. Cleared when it gets a turn for a probe.
    os::Instant progress_at_;
    // The QP's node while it is not queued, so that queueing allocates nothing.
    Queue::node_type spare_;
    Queue::iterator place_;
  };

  // How many of a process's cwnds have packets in flight. Relaxed: only a count.
  using BusyCount = std::atomic<uint32_t>;

  // The most packets in flight towards one socket, and towards all sockets together. The second
  // limit is there because all ACKs and READ responses arrive in our one socket.
  static constexpr uint32_t kLargestCwnd = 512;
  static constexpr uint32_t kAllCwnds = 1024;
  static constexpr uint32_t kProbes = 16;  // The most probes in flight, beside the cwnd.
  static constexpr os::Duration kLongestRto = std::chrono::milliseconds(500);

  explicit Congestion(BusyCount& busy) : busy_(busy) {}

  // Returns how many more packets a QP may send. If that is 0, the QP has been queued for a turn.
  uint32_t request(Share& share, uint32_t in_flight, os::Instant now);
  // Records what a QP has in flight after it has sent. The QP leaves the queue unless the cwnd has
  // `blocked` it.
  void settle(Share& share, uint32_t in_flight, bool blocked);
  // Gives turns to the queued QPs while the cwnd has room. Call it after anything that may have
  // made room. The caller holds the RX lock, which keeps the QPs alive, and no QP's lock.
  void run_queue();

  void acknowledged(Share& share, uint32_t packets, os::Instant now);
  // Takes an RTT sample, from a packet that was not retransmitted.
  void measured(os::Duration sample);
  // These two report a NAK and an RTO, of a QP that last sent at `sent`.
  void lost(os::Instant sent, os::Instant now);
  void timed_out(const Share& share, os::Instant sent, os::Instant now);
  void answered(const Share& share);

  // The RTO, before a QP's own backoff.
  [[nodiscard]] os::Duration rto() const;
  // Since when the QPs in the share's lane have been sending with hardly any answer, or kNever.
  [[nodiscard]] os::Instant unanswered_since(const Share& share) const {
    return (share.probing() ? probes_ : turns_).unanswered_since;
  }

 private:
  [[nodiscard]] uint32_t smallest() const;
  [[nodiscard]] uint32_t allowance(const Lane& lane) const;
  void count(Lane& lane, uint32_t before, uint32_t after);
  void charge(Share& share, uint32_t in_flight);
  void enqueue(Share& share);
  static void dequeue(Share& share);
  void doubt_waiting_qps();
  Share* next_turn();

  BusyCount& busy_;
  os::Relaxed<os::Duration> round_trip_;  // Written under the lock.

  os::SpinLock lock_;  // Guards the fields below, and is the last lock in the order.
  uint32_t cwnd_ = 32;
  uint32_t threshold_ = 96;  // Where slow start ends.
  uint32_t credit_ = 0;      // Packets acknowledged since the last additive increase.
  uint32_t strikes_ = 0;     // Rises with each turn that times out, and falls with each given.
  // Losses of packets sent before this time do not reduce the cwnd again.
  os::Instant reduced_at_;
  Lane turns_;
  Lane probes_;
  bool probe_lost_ = false;  // A probe has timed out since one was last answered.
};

}  // namespace hv::roce
