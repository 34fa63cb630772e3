// The process that owns a request's target: this process, or a peer. Owner::transfer() chooses
// among the three ways to its memory.
#pragma once

#include "transport/access.hpp"
#include "transport/local/peer.hpp"

namespace hv::transport {

// A cheap view, made for one request. It needs no lock.
class Owner {
 public:
  // For a peer that is ready. A process is its own peer for QPs that it connects to each other.
  Owner(verbs::Driver& driver, Peer& peer)
      : driver_(driver), peer_(&peer), segment_(peer.side().segment), token_(peer.token()) {}
  // For this process, on the wire. The caller holds no lock of the CQ `at_hand`, so it can raise
  // that CQ's event itself.
  explicit Owner(verbs::Driver& driver, verbs::Cq* at_hand = nullptr)
      : driver_(driver), at_hand_(at_hand), segment_(driver.segment.view()) {}

  [[nodiscard]] verbs::Driver& driver() const { return driver_; }
  [[nodiscard]] Peer* peer() const { return peer_; }
  [[nodiscard]] os::SegmentView segment() const { return segment_; }
  [[nodiscard]] shm::SegmentHeader& shared() const { return *segment_.at<shm::SegmentHeader>(0); }
  // The token under which we claim CQEs and WQEs in the owner's queues.
  [[nodiscard]] queue::Token token() const { return token_; }
  [[nodiscard]] bool is_this_process() const { return &shared() == &driver_.shared; }

  void notify(verbs::WakeUp wake_up) const;
  // Raises the CQ's event, if it is due, after a CQE has been published on a CQ that has a channel.
  void wake(queue::CqRing& cq, queue::CqRing::Place place, bool solicited) const;

  // Our mapping of a peer's MR; null if there is none, or `write` needs more than it allows. The
  // caller's hazard pointer shows a key of the MR, and Touch::kDirect.
  [[nodiscard]] const mr::Import* import_of(const mr::KeyEntry& region, bool write) const;

  // Moves the pieces, in order, by the best way that is open. Returns 0, or what stopped it:
  //   EFAULT       the first piece that is left has no pages behind it
  //   ESRCH        the owner has died
  //   ECANCELED    something has been revoked, or refused: check the request anew
  //   EAGAIN       try again later
  //   EINPROGRESS  the pieces wait in the request ring, which the caller holds until collect()
  int transfer(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard,
               shm::QpStatistics& statistics) const;
  // As transfer(), but only by system calls. EPERM where those are refused, and EINTR if a debugger
  // steps this thread.
  int by_system_call(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard) const;

 private:
  int in_own_memory(const MrAccess& access, Pieces& pieces) const;
  int by_mapping(const MrAccess& access, Pieces& pieces, shm::Hazard& hazard) const;

  verbs::Driver& driver_;
  Peer* peer_ = nullptr;
  verbs::Cq* at_hand_ = nullptr;
  os::SegmentView segment_;
  queue::Token token_ = 0;  // 0 stands for the owner itself.
};

}  // namespace hv::transport
