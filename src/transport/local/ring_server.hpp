// The target's side of the request rings (shm/request_ring.hpp). A thread that polls a CQ serves
// them; or the background thread, when a peer asks, and then for as long as requests keep coming.
#pragma once

#include "shm/payload_pool.hpp"
#include "verbs/driver.hpp"

namespace hv::transport {

class RingServer {
 public:
  explicit RingServer(verbs::Driver& driver) : driver_(driver), hint_(driver.shared.hazards) {}

  // For any thread that holds no lock of a queue. False if it did nothing.
  bool try_to_serve(uint32_t ring);

  // The rest are for the background thread, and name a shm::PeerArea by its offset.
  uint32_t open_area();
  // Stops serving its ring. The area itself lasts as long as the result.
  os::Segment::Block close_area(uint32_t area);
  // For one that its peer may still write to, and that can therefore never be used again.
  void keep(os::Segment::Block area) { orphans_.push_back(std::move(area)); }
  void attend(uint32_t area);

 private:
  static uint32_t ring_of(uint32_t area) { return area + offsetof(shm::PeerArea, ring); }

  // These have the lock.
  void serve(shm::RequestRing& ring);
  int execute(shm::RequestRing& ring, uint64_t sequence, uint64_t word, shm::Hazard& hazard);

  bool spin();

  verbs::Driver& driver_;
  os::QueueLock lock_;
  std::map<uint32_t, os::Segment::Block> areas_;  // By their rings' offsets.
  // The rings that were served last. One requester's doorbell may have hidden another's.
  std::array<shm::RequestRing*, 4> recent_{};
  shm::HazardHint hint_;

  // The background thread's.
  std::vector<os::Segment::Block> orphans_;
  bool spinning_ = false;
  os::Instant next_look_;
};

}  // namespace hv::transport
