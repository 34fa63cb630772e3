// The message that gets a process's background thread to look at something.
#pragma once

#include <cstdint>

namespace hv::verbs {

// A wake-up comes from a peer's socket, or from another thread of the process. It is only a hint:
// the state is in the segment, so one kEverything can stand for any number that were lost.
struct WakeUp {
  enum class Kind : uint32_t {
    kEverything,
    kCq,
    kQp,
    kSrq,
    kRetry,     // A responder may now take the WRs that had to wait for it.
    kPosted,    // Receives have been posted, so the requesters that wait for them should hear.
    kPayloads,  // A request overlaps a payload that waits in the CQ.
    kChannel,
    // The rest concern the connection between two processes, and transport::Peer handles them.
    kPage,      // Comes with the fabric::Page of the sender's run, before kSegment.
    kSegment,   // Comes with the sender's segment, for a receiver of the same user.
    kReady,     // Names the shm::PeerArea that the receiver may use, or 0 to stay unmapped.
    kRequests,  // The sender's request ring needs a thread.
    kChannelWanted,
    kChannelLent,  // Comes with the completion channel's eventfd.
    kChannelGone,
    kWithdrawn,  // The sender has withdrawn exports, which the receiver should unmap.
  };

  Kind kind;
  uint32_t name = 0;  // A handle or a QP number.
};

}  // namespace hv::verbs
