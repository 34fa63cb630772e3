// The target's side of the request rings (shm/request_ring.hpp). A thread that polls a CQ serves
// them; or the background thread, when a peer asks, and then for as long as requests keep coming.
#pragma once

#include "shm/payload_pool.hpp"
#include "verbs/driver.hpp"

namespace hv::transport {

// `lock_` guards the rings' side in this process, so one thread serves at a time.
class RingServer {
 public:
  explicit RingServer(verbs::Driver& driver) : driver_(driver), hint_(driver.shared.hazards) {}

  // Serves the ring at this offset, and the other recent rings. The caller holds no queue's lock.
  // False if another thread is serving.
  bool try_to_serve(uint32_t ring);

  // The background thread calls the rest, which name a shm::PeerArea by its offset.
  uint32_t open_area();
  // Stops serving the area's ring. The area's memory lasts as long as the result.
  os::Segment::Block close_area(uint32_t area);
  // Keeps for ever an area that its peer may still write to, so that it is never reused.
  void keep(os::Segment::Block area) { orphans_.push_back(std::move(area)); }
  // Serves an area's ring because its peer has asked, and then spins for more if a processor is
  // free.
  void attend(uint32_t area);

 private:
  static uint32_t ring_of(uint32_t area) { return area + offsetof(shm::PeerArea, ring); }

  // The caller of these two holds `lock_`.
  void serve(shm::RequestRing& ring);
  int execute(shm::RequestRing& ring, uint64_t sequence, uint64_t word, shm::Hazard& hazard);

  bool spin();

  verbs::Driver& driver_;
  os::QueueLock lock_;
  std::map<uint32_t, os::Segment::Block> areas_;  // By their rings' offsets.
  // The rings that were served last. The segment names only one active ring, so a requester may
  // have been overwritten by another.
  std::array<shm::RequestRing*, 4> recent_{};
  shm::HazardHint hint_;

  // Only the background thread uses these.
  std::vector<os::Segment::Block> orphans_;
  bool spinning_ = false;
  os::Instant next_look_;
};

}  // namespace hv::transport
