// What all of a process's contexts share: the segment, the tables and the background thread.
//
// Locks, in the order in which they are taken: a QP's `modifying`, `control`, the wire's
// RX lock, a QP's send queue, a TX batch, CQs by address, a receive queue or `binding`, a
// channel, the waiters, timers and the link. Only the first is held for as long as another process
// is stopped.
#pragma once

#include <map>

#include "mr/regions.hpp"
#include "os/in_library.hpp"
#include "os/queue_lock.hpp"
#include "queue/receive_queue.hpp"
#include "shm/request_ring.hpp"
#include "shm/segment_header.hpp"
#include "verbs/flush_worker.hpp"
#include "verbs/observer.hpp"
#include "verbs/port.hpp"
#include "verbs/stragglers.hpp"
#include "verbs/waiters.hpp"

namespace hv::verbs {

class Context;
class Mw;
class Srq;

// Finds the QP of a completion. An entry changes only under the lock of the CQ that it names.
struct alignas(64) QpEntry {
  static constexpr uint32_t kNoTag = UINT32_MAX;

  os::Relaxed<Cq*> recv_cq;
  Qp* qp;
  uint32_t tag;  // That of the CQEs which it accepts.
  // So that a poll finds these with no look at the QP.
  uint32_t qpn;
  os::QueueLock* receive_lock;
  queue::ReceiveQueue* receives;
  shm::Consumption* consumption;
  shm::QpStatistics* statistics;
};

// Gives up the control mutex for a while, as one must to wait for another process.
class Unlocked {
 public:
  explicit Unlocked(std::mutex& control) : control_(control) { control.unlock(); }
  explicit Unlocked(std::unique_lock<std::mutex>& control) : Unlocked(*control.mutex()) {}
  ~Unlocked() { control_.lock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;

 private:
  std::mutex& control_;
};

class Driver final : mr::Regions::Host {
 public:
  explicit Driver(const Settings& settings, const Profile& chosen = {});
  ~Driver() { loop.stop(); }

  // The link outlives every context, and stops `loop` before it goes.
  void attach(Link& link) { link_ = &link; }
  [[nodiscard]] Link& link() const { return *link_; }

  [[nodiscard]] QpEntry& qp_entry(uint32_t qpn) const {
    return reinterpret_cast<QpEntry*>(qp_table_.data())[index_of(qpn)];
  }

  // Executes what a peer has posted to its request ring. True if there was anything.
  bool serve_requests() {
    const uint32_t ring = shared.active_ring;
    return ring != 0 && segment.view().at<shm::RequestRing>(ring)->has_requests() &&
           link_->serve(ring);
  }

  // After a change to an MR's keys or cautions: returns once no request that missed it can reach
  // the MR's bytes, and the payloads for them are placed. The caller holds no lock.
  void quiesce(uint32_t lkey) override;

  // Has the background thread attend to something. The caller may hold any lock.
  void defer(WakeUp wake_up, os::Duration delay = {});

  // Wakes the senders that sleep for want of a receive, at once or soon. The caller holds no lock.
  void announce_receives();

  // These two are about the requesters at the QPs that `picks`. The caller holds no lock.
  using Picker = std::function<bool(const Qp&)>;
  // Waits for those that are at work now, stopped or not. False at the deadline.
  bool await_requesters(const Picker& picks, os::Instant deadline = os::kNever);
  // Returns once `close(true)` is in force, and each has either left or will see that.
  void shut_out_requesters(const Picker& picks, const std::function<void(bool)>& close);

  // These are for the background thread.
  void attend(WakeUp wake_up);
  // Clears up what a peer that has died left half done.
  void forget_peer(queue::Token token);
  // Gives other paths to the QPs that were connected to a block before its holder turned out to
  // share no memory with us.
  void reopen_paths(uint32_t block);
  // Takes in what peers have written to any CQ.
  void absorb_all();
  // Tells every context of an event of the port or the device.
  void announce(ibv_event_type event);

  // Guards all that the data path does not use.
  std::mutex control;
  const Profile profile;
  const Port port;
  os::Segment segment;
  shm::SegmentHeader& shared;
  os::EventLoop loop;
  mr::Regions regions;
  Waiters waiters;
  Stragglers stragglers;
  Observers<Observer> observers;  // Complete before the link is attached.
  os::Relaxed<bool> port_down;
  Management* management = nullptr;
  os::Relaxed<Poller*> poller;  // While a link wants idle pollers to work for it.

  NumberPool pd_handles{"max_pd", 1, kMaxPd};
  NumberPool ah_handles{"max_ah", 1, kMaxAh};
  NumberPool cq_handles{"max_cq", 1, kMaxCq};
  NumberPool srq_handles{"max_srq", 1, kMaxSrq};
  NumberPool qp_indexes{"max_qp", 0, kMaxQp - 1};
  std::list<Context*> contexts;
  uint32_t channels_made = 0;
  std::map<uint32_t, Channel*> channels;
  std::map<uint32_t, Cq*> cqs;
  std::map<uint32_t, Srq*> srqs;
  std::map<uint32_t, Qp*> qps;
  std::map<uint32_t, Mw*> windows;
  os::SpinLock binding;  // Guards what the windows are bound to.

 private:
  struct DeferredWakeUps {
    std::array<WakeUp, 256> wake_ups;
    size_t count = 0;
    os::Instant due = os::kNever;
  };

  void withdrawn() override;
  void place_payloads(uint32_t lkey, std::vector<Straggler> left_behind);
  void run_deferred();
  void attend_cq(Cq& cq);
  void wake_senders();

  Link* link_ = nullptr;
  os::Mapping qp_table_;
  os::Relaxed<os::Instant> next_waking_;
  os::SpinLock deferred_lock_;
  DeferredWakeUps deferred_;
  os::EventLoop::Timer deferred_timer_;

 public:
  // The last, since its thread uses the others.
  FlushWorker flushes{[this] { defer({WakeUp::Kind::kPosted}); }};
};

}  // namespace hv::verbs
