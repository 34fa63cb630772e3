// Congestion control for all the QPs that send to one socket: one cwnd, one RTO, and a queue in
// which they wait for their turns. A read counts as the packets of its response.
//
// Sockets and Ethernet drop what they cannot hold, so the cwnd follows TCP's: slow start, then
// additive increase. A QP whose peer QP may be gone or not ready sends single packets, probes.
// Those have a lane of their own, so that no other QP waits for them.
//
// It does no I/O and reads no clock. Thread-safe.
#pragma once

#include <atomic>
#include <map>

#include "os/atomic.hpp"
#include "os/spin_lock.hpp"

namespace hv::roce {

class Congestion {
 public:
  class Share;

 private:
  // By Share::progress_at_ for probes, latest first; and otherwise in order of arrival.
  using Queue = std::multimap<os::Instant, Share*, std::greater<>>;

  struct Lane {
    Queue queue;
    uint32_t in_flight = 0;
    os::Relaxed<os::Instant> unanswered_since{os::kNever};
  };

 public:
  // One QP's part in the cwnd.
  class Share {
   public:
    Share();
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;

    // The QP is first in the queue, and there is room. It must call request() or settle().
    virtual void take_turn() = 0;

    // True while the QP may have only a probe in flight. That ends with its next progress.
    [[nodiscard]] bool probing() const { return probing_; }
    void start_probing() { probing_ = true; }

   protected:
    ~Share() = default;

   private:
    friend class Congestion;
    [[nodiscard]] bool queued() const { return spare_.empty(); }

    os::Relaxed<bool> probing_{false};
    Lane* lane_ = nullptr;  // Where it is charged and queued.
    uint32_t charged_ = 0;
    os::Instant progress_at_;  // Of its latest, unless it has had a probe's turn since.
    Queue::node_type spare_;   // Its node while it is not queued, so that nothing is allocated.
    Queue::iterator place_;
  };

  // How many of a process's cwnds have packets in flight. Relaxed: only a count.
  using BusyCount = std::atomic<uint32_t>;

  // In packets: the most in flight towards one socket; and to all together, since their ACKs and
  // read responses meet in ours.
  static constexpr uint32_t kLargestCwnd = 512;
  static constexpr uint32_t kAllCwnds = 1024;
  static constexpr uint32_t kProbes = 16;  // In flight beside the cwnd.
  static constexpr os::Duration kLongestRto = std::chrono::milliseconds(500);

  explicit Congestion(BusyCount& busy) : busy_(busy) {}

  // Returns how many more packets a QP may send. If none, it waits in the queue.
  uint32_t request(Share& share, uint32_t in_flight, os::Instant now);
  // After a QP has sent what it can. Unless it is `blocked` by the cwnd, it leaves the queue.
  void settle(Share& share, uint32_t in_flight, bool blocked);
  // Gives turns while there is room. Call it after whatever may have made some, with no lock of a
  // QP, and while no QP can be destroyed.
  void run_queue();

  void acknowledged(Share& share, uint32_t packets, os::Instant now);
  // The round trip of a packet that was sent only once.
  void measured(os::Duration sample);
  // These two are about a QP that last sent at `sent`.
  void lost(os::Instant sent, os::Instant now);
  void timed_out(const Share& share, os::Instant sent, os::Instant now);
  void answered(const Share& share);

  // Before any backoff.
  [[nodiscard]] os::Duration rto() const;
  // Since when the QPs in this one's lane have sent and hardly any has had an answer; or kNever.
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

  os::SpinLock lock_;  // Comes after all others. Guards what follows.
  uint32_t cwnd_ = 32;
  uint32_t threshold_ = 96;  // Where slow start ends.
  uint32_t credit_ = 0;      // Packets acknowledged since the last additive increase.
  uint32_t strikes_ = 0;     // Rises with each turn that times out, and falls with each given.
  os::Instant reduced_at_;   // What was sent until then does not reduce the cwnd again.
  Lane turns_;
  Lane probes_;
  bool probe_lost_ = false;  // Since the last was answered.
};

}  // namespace hv::roce
