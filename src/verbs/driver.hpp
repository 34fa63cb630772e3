// What all of a process's devices share, as they would share a kernel driver: the segment, the
// tables of objects, and the background thread.
//
// Locks are taken in this order:
//   1. a QP's or SRQ's `modifying_`, or a CQ's `resizing_`: only these are held for as long as
//      another process is stopped
//   2. the control mutex
//   3. the wire's RX lock
//   4. a QP's send lock
//   5. a TX batch of the wire
//   6. CQs' locks, by address
//   7. a receive queue's lock, or ObjectTables::binding
//   8. a completion channel's mutex
//   9. the locks of wait lists, timers, GID tables and the table of peers
#pragma once

#include "os/in_library.hpp"
#include "os/mutex.hpp"
#include "shm/request_ring.hpp"
#include "shm/segment_header.hpp"
#include "verbs/background.hpp"
#include "verbs/device.hpp"
#include "verbs/flush_worker.hpp"
#include "verbs/link_monitor.hpp"
#include "verbs/object_tables.hpp"
#include "verbs/observer.hpp"
#include "verbs/peers.hpp"
#include "verbs/revocation.hpp"
#include "verbs/router.hpp"
#include "verbs/stragglers.hpp"
#include "verbs/waiters.hpp"

namespace hv::verbs {

using os::Unlocked;

// One for each process, while any device is open. The control mutex guards it, except where a
// member's class says otherwise.
class Driver {
 public:
  explicit Driver(const Settings& settings, Profile chosen = {});
  ~Driver() { loop.stop(); }

  // The transport layer provides these four interfaces. They outlive every context, and their owner
  // stops `loop` before it destroys them.
  void attach(Peers& local, Router& routes, MadSender& sender, HazardScan& scan) {
    peers_ = &local;
    router_ = &routes;
    mads_ = &sender;
    hazards_ = &scan;
  }
  // False while the device is being opened, when `loop` runs already. The caller holds the control
  // mutex.
  [[nodiscard]] bool has_transport() const { return peers_ != nullptr; }
  [[nodiscard]] Peers& peers() const { return *peers_; }
  [[nodiscard]] Router& router() const { return *router_; }
  [[nodiscard]] MadSender& mads() const { return *mads_; }
  [[nodiscard]] HazardScan& hazards() const { return *hazards_; }
  // The block of QP numbers that this process holds.
  [[nodiscard]] uint32_t block() const { return shared.identity.block; }

  // Makes the connection manager the receiver of MADs. The caller holds the control mutex.
  void attach(Management& manager);

  // Executes the requests that a peer has posted to its request ring. True if there were any.
  bool serve_requests() {
    const uint32_t ring = shared.active_ring;
    return ring != 0 && segment.view().at<shm::RequestRing>(ring)->has_requests() &&
           peers_->serve(ring);
  }

 private:
  // These are initialized before `loop` starts, whose handlers may call has_transport().
  Peers* peers_ = nullptr;
  Router* router_ = nullptr;
  MadSender* mads_ = nullptr;
  HazardScan* hazards_ = nullptr;

 public:
  // The control mutex guards everything that the data path does not use.
  std::mutex control;
  const Profile profile;
  os::Segment segment;
  shm::SegmentHeader& shared;
  os::EventLoop loop;
  Devices devices;
  // If a later member's constructor throws, the thread may be in a handler of `devices`.
  std::unique_ptr<os::EventLoop, void (*)(os::EventLoop*)> stop_loop{
      &loop, [](os::EventLoop* running) { running->stop(); }};
  Revocation revocation{*this};
  mr::Regions regions;
  Waiters waiters{loop};
  Stragglers stragglers{loop};
  Observers<Observer> observers;  // Complete before the transport layer is attached.
  Management* connection_manager = nullptr;
  // Gets the MADs: the connection manager, or an observer that stands before it.
  Management* management = nullptr;
  os::Relaxed<Poller*> poller;  // Not null while a link wants polling threads to receive for it.
  ObjectTables objects;
  Background background{*this, loop};
  LinkMonitor links;

  // Destroyed first, since its thread uses the other members.
  FlushWorker flushes{[this] { background.defer({WakeUp::Kind::kPosted}); }};
};

}  // namespace hv::verbs
