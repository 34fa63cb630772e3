// The responder: it plays the target's adapter for one request, on every link. It applies the
// rules, has the bytes moved, and writes the receive's CQE. A local request is a message of one
// packet, which its requester executes; that process may be stopped or killed between any two
// steps.
#pragma once

#include "transport/buffers.hpp"
#include "transport/local/payload_log.hpp"
#include "transport/rules/flush.hpp"

namespace hv::transport {

// What the responder keeps between the packets of a message, or between the tries of a local WR
// that has to wait. The lock of its path guards it: the send lock, or the wire's RX lock.
class ResponderState {
 public:
  ResponderState() = default;
  ~ResponderState() { release_ring(); }
  ResponderState(const ResponderState&) = delete;
  ResponderState& operator=(const ResponderState&) = delete;

  // The QP from which a receive WQE has been taken for this message, or 0.
  [[nodiscard]] uint32_t receive_of() const { return receive_of_; }
  [[nodiscard]] bool holds_ring() const { return ring_of_ != nullptr; }
  // How many of the request's bytes have been moved.
  [[nodiscard]] uint64_t moved() const { return moved_; }

  // Remembers a receive WQE that has been taken, until its CQE is published.
  void hold_receive(const QpView& resources, queue::Cursor receive);
  // Remembers that the request waits in a peer's request ring, after Owner::transfer() gave
  // EINPROGRESS.
  void hold_ring(Peer& peer) { ring_of_ = peer.shared_from_this(); }
  // Collects what the request ring has done of a request of `length` bytes. The results of a read
  // or an atomic go to `buffers`.
  Outcome collect(verbs::Driver& driver, Buffers buffers, uint64_t length);

  // Call this after each try of a request. Any outcome but kBusy makes the next try start afresh.
  void conclude(const Outcome& outcome);
  // Completes the held receive as flushed. A UD or XRC responder would never do so, since it is not
  // connected to this requester.
  void flush_receive(verbs::Driver& driver, shm::HazardHint& hint, uint32_t xrc_qpn);

  PayloadLog payloads;
  bool flush_asked = false;  // The target has yet to answer a persistent flush.

 private:
  friend class Responder;

  void release_ring();

  queue::Cursor receive_{};
  uint32_t receive_of_ = 0;
  uint32_t receive_generation_ = 0;
  std::shared_ptr<Peer> receive_owner_;  // Null if this process owns the receive.
  std::shared_ptr<Peer> ring_of_;
  uint64_t moved_ = 0;
};

// Executes one try of one request, on the stack. Each step gives kDone, or else the request's
// outcome. After kBusy the caller repeats the same steps later.
class Responder {
 public:
  // Hears of a rejected packet whose cause no completion will show.
  class Witness {
   public:
    virtual void refused(const Fault& fault) = 0;

   protected:
    ~Witness() = default;
  };

  // `resources` is the QP whose PD, receives and CQ the request uses: `target` itself, or on XRC an
  // SRQ's context. `hazard` shows `resources`. `statistics` are those of the caller's own QP.
  Responder(ResponderState& state, const QpView& target, const QpView& resources,
            shm::Hazard& hazard, shm::QpStatistics& statistics, Witness* witness = nullptr)
      : state_(state),
        target_(target),
        resources_(resources),
        hazard_(hazard),
        statistics_(statistics),
        witness_(witness) {}

  // True if the outcome was kBusy only because the caller must take a new hazard pointer.
  [[nodiscard]] bool cancelled() const { return cancelled_; }

  // Call this between the response packets of one read, each of which is moved as a request of its
  // own.
  void rewind() { passed_ = 0; }

  // The first step for each packet. kUnanswered if the QP ignores the packet.
  Outcome arrive(const Request& request);
  // Checks a message's first packet against the QP's attributes.
  Outcome admit(const Request& request);
  // Checks the SRQ that each XRC packet names.
  Outcome admit_srq(uint32_t srqn);
  // Checks the whole range of a read or a write first, so that a request that fails has changed
  // nothing.
  Outcome admit_range(ibv_wr_opcode opcode, const ibv_sge& remote);

  // Takes a receive WQE, unless one is held already, and holds it until publish(). If there is none
  // and the requester is `asleep`, the next ibv_post_recv wakes the requester.
  Outcome take_receive(bool asleep);
  // Copies `length` bytes into that receive: those with which `message.length` has just grown.
  Outcome scatter(Buffers& buffers, uint32_t length);
  // scatter() for a whole local message, whose payload travels with its CQE where that is quicker.
  // A `stream` of sends gains by that even if they are long.
  Outcome send(Buffers& buffers, bool stream);
  // Moves the bytes of a read or a write.
  Outcome copy(ibv_wr_opcode opcode, const ibv_sge& remote, Buffers& buffers);
  Outcome atomic(const mr::Atomic& atomic, uint32_t rkey, uint64_t address, Buffers& result);
  Outcome flush(const Flush& flush);

  // The last steps of a message that has used up a receive: invalidating its rkey, writing its CQE,
  // and raising the CQ's event. The caller may hold a CQ's lock for publish(), but not for wake(),
  // which it calls after any outcome.
  Outcome invalidate();
  Outcome publish();
  void wake();

  Outcome reject(const Nak& nak);

  RecvInfo message{};

 private:
  // A payload that travels with the CQE.
  struct Payload {
    uint8_t flag = 0;
    uint64_t address = 0;
    shm::Cell cell{};
    std::array<std::byte, queue::kMaxInlinePayload> bytes{};
  };

  // True for RC and UC, where the one requester knows the order of the QP's CQEs.
  [[nodiscard]] bool is_connected() const {
    return &resources_ == &target_ && target_.record.type != IBV_QPT_UD;
  }
  [[nodiscard]] bool logs_payloads() const { return is_connected() && target_.owner.peer(); }
  Fault resolve(ibv_wr_opcode opcode, uint32_t pd, const ibv_sge& bytes, MrAccess& access);
  bool goes_in_cell(const MrAccess& access, bool stream);
  bool await_payloads(os::Range bytes);
  Outcome move(const MrAccess& access, ibv_sge remote, Buffers& buffers);
  Outcome move_one_sided(const MrAccess& access, const ibv_sge& remote, Buffers& buffers);
  Outcome move_some(const MrAccess& access, const ibv_sge& remote, Buffers& buffers, int& error);
  Outcome refuse_bytes(const Fault& fault);
  Outcome ask_for_flush(const Flush& flush);
  Outcome push(const Nak& nak);

  ResponderState& state_;
  const QpView& target_;
  const QpView& resources_;
  shm::Hazard& hazard_;
  shm::QpStatistics& statistics_;
  Witness* witness_;
  bool cancelled_ = false;
  uint64_t passed_ = 0;     // How far into the request's bytes this try has come.
  queue::Receive receive_;  // Valid after take_receive().
  Payload payload_;
  std::optional<queue::CqRing::Place> published_;  // Has no entry if the CQ has overrun.
  bool solicited_ = false;
};

}  // namespace hv::transport
