// The responder: it plays the target's adapter for one request, on every link. It applies the
// rules, has the bytes moved, and writes the receive's CQE. A local request is a message of one
// packet, which its requester executes; that process may be stopped or killed between any two
// steps.
#pragma once

#include "transport/buffers.hpp"
#include "transport/local/payload_log.hpp"
#include "transport/rules/flush.hpp"

namespace hv::transport {

// What outlasts one packet, or one try of a request that has to wait.
class ResponderState {
 public:
  ResponderState() = default;
  ~ResponderState() { release_ring(); }
  ResponderState(const ResponderState&) = delete;
  ResponderState& operator=(const ResponderState&) = delete;

  // The number of the QP one of whose receives it holds, or 0.
  [[nodiscard]] uint32_t receive_of() const { return receive_of_; }
  [[nodiscard]] bool holds_ring() const { return ring_of_ != nullptr; }
  // How many of the request's bytes have been moved.
  [[nodiscard]] uint64_t moved() const { return moved_; }

  // For a receive that has been taken.
  void hold_receive(const QpView& resources, queue::Cursor receive);
  // After EINPROGRESS.
  void hold_ring(Peer& peer) { ring_of_ = peer.shared_from_this(); }
  // Takes in what the ring has done of a request of `length` bytes. A fetch's go to `buffers`.
  Outcome collect(verbs::Driver& driver, Buffers buffers, uint64_t length);

  // After each try of a request.
  void conclude(const Outcome& outcome);
  // Completes the receive that it holds as flushed, since its QP knows nothing of this requester.
  void flush_receive(verbs::Driver& driver, shm::HazardHint& hint, uint32_t xrc_qpn);

  PayloadLog payloads;
  bool flush_asked = false;  // The target has yet to answer a persistent flush.

 private:
  friend class Responder;

  void release_ring();

  queue::Cursor receive_{};
  uint32_t receive_of_ = 0;
  uint32_t receive_generation_ = 0;
  std::shared_ptr<Peer> receive_owner_;  // Null in this process.
  std::shared_ptr<Peer> ring_of_;
  uint64_t moved_ = 0;
};

// Each step gives kDone, or the request's outcome. After kBusy the same steps come again.
class Responder {
 public:
  // Hears of a packet that is refused, where no completion will say why.
  class Witness {
   public:
    virtual void refused(const Fault& fault) = 0;

   protected:
    ~Witness() = default;
  };

  // `home` is the QP whose PD, receives and CQ the request uses: `target`, or on XRC an SRQ's
  // inlet. `hazard` shows it. `statistics` are the caller's own.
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

  // Between the responses to one read, each of which is moved as a request of its own.
  void rewind() { passed_ = 0; }

  // For each packet. kUnanswered if the QP ignores it.
  Outcome arrive(const Request& request);
  // For a message's first packet.
  Outcome admit(const Request& request);
  // For each packet on XRC.
  Outcome admit_srq(uint32_t srqn);
  // For a read's or a write's whole range, so that one that fails has changed nothing.
  Outcome admit_range(ibv_wr_opcode opcode, const ibv_sge& remote);

  // Holds a receive, if it does not yet, until publish(). With `asleep`, a post to it wakes us.
  Outcome take_receive(bool asleep);
  // Puts the last `length` bytes of `message` so far into that receive.
  Outcome scatter(Buffers& buffers, uint32_t length);
  // The same for a whole local message, which goes with its CQE where that is quicker. A `stream`
  // gains by that even if it is long.
  Outcome send(Buffers& buffers, bool stream);
  // A read or a write.
  Outcome copy(ibv_wr_opcode opcode, const ibv_sge& remote, Buffers& buffers);
  Outcome atomic(const mr::Atomic& atomic, uint32_t rkey, uint64_t address, Buffers& result);
  Outcome flush(const Flush& flush);

  // The last steps of a message that has used up a receive. The caller may hold a CQ's lock for
  // publish(), but not for wake(), which comes after any outcome.
  Outcome invalidate();
  Outcome publish();
  void wake();

  Outcome reject(const Nak& nak);

  RecvInfo message{};

 private:
  // A payload that goes with the CQE.
  struct Payload {
    uint8_t flag = 0;
    uint64_t address = 0;
    shm::Cell cell{};
    std::array<std::byte, queue::kMaxInlinePayload> bytes{};
  };

  // Only the requester of a connected QP knows the order of its CQEs.
  [[nodiscard]] bool is_connected() const {
    return &resources_ == &target_ && target_.record.type != IBV_QPT_UD;
  }
  [[nodiscard]] bool logs_payloads() const { return is_connected() && target_.owner.peer(); }
  Fault resolve(ibv_wr_opcode opcode, uint32_t pd, const ibv_sge& bytes, Access& access);
  bool goes_in_cell(const Access& access, bool stream);
  bool await_payloads(os::Range bytes);
  Outcome move(const Access& access, ibv_sge remote, Buffers& buffers);
  Outcome move_some(const Access& access, const ibv_sge& remote, Buffers& buffers, int& error);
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
  uint64_t passed_ = 0;     // How many of the request's bytes this try has come to.
  queue::Receive receive_;  // After take_receive().
  Payload payload_;
  std::optional<queue::CqRing::Place> published_;  // It has no slot if the CQ has overrun.
  bool solicited_ = false;
};

}  // namespace hv::transport
