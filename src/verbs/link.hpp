// What the device asks of a link, and what a link may tell the device.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "base/limits.hpp"
#include "base/outcome.hpp"
#include "os/clock.hpp"
#include "os/segment.hpp"
#include "shm/hazard.hpp"
#include "verbs/management.hpp"

namespace hv::verbs {

class Qp;
using shm::Revoked;

// A path's quick way for usual requests. The caller holds the QP's send lock.
class DirectPoster {
 public:
  // Posts and finishes requests from the head of a list, and returns the first that it declines.
  virtual ibv_send_wr* post(ibv_send_wr* wr) = 0;

 protected:
  ~DirectPoster() = default;
};

// Carries one QP's requests. The caller holds the QP's send lock, so nothing here waits for long.
class Path {
 public:
  virtual ~Path() = default;
  // `asleep` says that the program may not poll, and so will not try again by itself.
  virtual Outcome execute(const ibv_send_wr& wr, bool asleep) = 0;
  // Goes on with the requests that are pending, and those behind them.
  virtual void push() {}
  // True while a request is under way.
  [[nodiscard]] virtual bool has_begun() const { return has_begun_waiting(); }
  // True if that is the oldest, which has had to wait, and needs execute() to go on.
  [[nodiscard]] virtual bool has_begun_waiting() const { return false; }
  // The oldest request, which had to wait, will not be tried again.
  virtual void abandon() {}
  // Lets go of a peer that has died.
  virtual void drop_dead_peer() {}
};

// For the program's threads, which hold no lock.
class Poller {
 public:
  virtual ~Poller() = default;
  // A CQ was found empty. `awake` says that it is not armed.
  virtual void poll(bool awake) = 0;
  virtual void expect_sleep() = 0;
};

// A requester whose hazard pointer has been cancelled (shm/hazard.hpp).
struct Straggler {
  const shm::HazardRecord* record;
  uint64_t cancelled_at;  // With the record, it tells one straggler from another.
  std::function<bool()> has_ended;
};

// How a grace period went.
struct Grace {
  // Whether a requester that is stopped may be left behind. With kCancelOwnToo so may a thread of
  // this process that does not finish at once.
  enum class Stopped { kAwait, kCancel, kCancelOwnToo };

  bool over = true;  // False at the deadline.
  std::vector<Straggler> stragglers;
};

// Keeps the wire's port open. Release it under the control mutex.
using PortHold = std::shared_ptr<void>;

// A process of this host whose segment we have mapped.
struct MappedProcess {
  std::shared_ptr<void> hold;  // Keeps the rest valid.
  os::SegmentView segment;
  int segment_fd;
  pid_t pid;
  pid_t thread;
};

// Asks the background thread to look at something. It is only a hint: the state is in the segment.
struct WakeUp {
  enum class Kind : uint32_t {
    kEverything,
    kCq,
    kQp,
    kSrq,
    kRetry,
    kPosted,
    kPayloads,  // A request overlaps a payload that waits in the CQ.
    kChannel,
    // These are about the link between two processes, which handles them itself.
    kSegment,   // It comes with the sender's segment, for a receiver of the same user.
    kReady,     // Names the shm::PeerArea that the receiver may use, or 0 to stay apart.
    kRequests,  // The sender's request ring needs a thread.
    kChannelWanted,
    kChannelLent,  // It comes with the channel's eventfd.
    kChannelGone,
    kWithdrawn,  // Some exports are.
  };

  Kind kind;
  uint32_t name = 0;  // A handle or a QP number.
};

class Link {
 public:
  virtual ~Link() = default;

  // The block of QP numbers that this process holds.
  [[nodiscard]] virtual uint32_t block() const = 0;

  [[nodiscard]] virtual bool uses_wire(const os::Address& destination) const = 0;

  // For a QP that is entering RTR. Destroy the result under the control mutex alone.
  virtual std::unique_ptr<Path> open_path(Qp& qp, const ibv_qp_attr& attr) = 0;
  virtual PortHold hold_port(const os::Address& ours) = 0;
  // At the addresses where other hosts could reach a listener. It leaves out what is taken.
  virtual PortHold hold_ports(const os::Address& listening, bool both_families) = 0;
  // Tells requesters that sleep on us to try again. Returns how many processes it told.
  virtual unsigned wake_requesters() = 0;

  // Executes what waits in the shm::RequestRing at this offset. False if this thread did nothing.
  virtual bool serve(uint32_t ring) = 0;
  // Passes a notice on to the peers that it concerns: kWithdrawn or kChannelGone.
  virtual void broadcast(WakeUp wake_up) = 0;

  // The holder of a block, if we know it.
  virtual std::optional<MappedProcess> mapped_process(uint32_t block) = 0;
  // Connects to the holder of a block, whose end Management then hears of. False if there is none.
  virtual bool reach(uint32_t block) = 0;
  // May lose the datagram.
  virtual void send_mad(const MadPeer& receiver, const Mad& mad) = 0;

  // These wait for other processes, so the program's threads call them with no lock.
  // Gets to know the owner of a QP, if that is quick, so that the first request need not wait.
  virtual void introduce(uint32_t qpn) = 0;
  // Likewise, lets ports that have just been opened get ready.
  virtual void await_ports() = 0;
  // Gets to know all processes of the host that use multicast, now and later.
  virtual void join_multicast() = 0;
  // A grace period: waits until no requester uses what was revoked.
  virtual Grace await_hazards(const Revoked& revoked, os::Instant deadline = os::kNever,
                              Grace::Stopped stopped = Grace::Stopped::kCancel) = 0;
};

}  // namespace hv::verbs
