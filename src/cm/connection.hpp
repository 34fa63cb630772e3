// The CM's state machine. It does no I/O and reads no clock, so tests can drive it through a
// network that loses, duplicates and reorders messages.
#pragma once

#include <rdma/rdma_cma.h>

#include "cm/message.hpp"
#include "os/clock.hpp"

namespace hv::cm {

// One end of a connection, or of a SIDR exchange, which looks up a UD QP. The "user" is the program
// behind the rdma_cm_id. The control mutex guards it.
class Connection {
 public:
  enum class State {
    kIdle,
    kReqSent,  // Active side: waiting for the REP.
    kRepRcvd,  // Active side: waiting for the user to ready its QP.
    kReqRcvd,  // Passive side: waiting for the user to accept or reject.
    kRepSent,  // Passive side: waiting for the RTU.
    kEstablished,
    kDreqSent,
    kRejSent,   // Rejected after a REP was sent, so the peer may be established.
    kTimewait,  // Ended, but still answering retransmitted messages.
    kClosed,
  };

  // Carries messages to the peer, and events to the user.
  class Output {
   public:
    virtual ~Output() = default;
    virtual void send(const Message& message) = 0;
    // `cause` is the peer's message that led to the event, or null.
    virtual void report(rdma_cm_event_type event, int status, const Message* cause) = 0;
  };

  // `pause` is the time before an unanswered message is first retransmitted. It doubles with each
  // retransmission.
  Connection(Output& output, uint32_t id, os::Duration pause)
      : output_(output), id_(id), first_pause_(pause) {}

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] uint32_t peer_id() const { return peer_id_; }
  [[nodiscard]] bool awaits_answer_to(Kind kind) const {
    return retransmit_at_ != os::kNever && last_ && last_->kind == kind;
  }
  // The transaction id of the peer's REQ, if this end has answered it with a REP.
  [[nodiscard]] std::optional<uint64_t> accepted_transaction() const {
    return sent_rep_ ? std::optional(transaction_) : std::nullopt;
  }
  // True if this end has ended the connection, and awaits the peer's DREP.
  [[nodiscard]] bool ending() const {
    return state_ == State::kDreqSent || state_ == State::kRejSent;
  }
  // When to call expire().
  [[nodiscard]] os::Instant due() const { return std::min(retransmit_at_, deadline_); }

  // The user's calls. Each returns false in the wrong state, and fills in its message's
  // communication ids.
  bool connect(const Message& request, os::Instant now);
  bool accept(const Message& reply, os::Instant now);
  bool reject(const Message& refusal, os::Instant now);
  bool establish();
  // rdma_notify: the passive QP has received a packet, which stands in for a lost RTU.
  bool notify(os::Instant now);
  bool disconnect(os::Instant now);
  // The user has destroyed its id. Sends the REJ or DREQ that ends the connection in its present
  // state.
  void abandon(os::Instant now);

  void receive(const Message& message, os::Instant now);
  void expire(os::Instant now);
  // The peer's process has died, or nobody holds its port. A recent REQ is retransmitted
  // regardless, in case a listener is about to appear, so call this again after each failed
  // delivery.
  void lose_peer(os::Instant now);

  // The answer to a message that belongs to no connection or listener, if it needs one.
  static std::optional<Message> answer_stray(const Message& message);
  static Message refusal_of(const Message& request, Verdict verdict);

 private:
  [[nodiscard]] bool searching() const;
  void receive_request(const Message& request);
  void receive_reply(const Message& reply, os::Instant now);
  void receive_dreq(const Message& dreq, os::Instant now);
  void become_established(const Message* cause, os::Instant now);

  void send(Message message);
  void send_until_answered(State next, const Message& message, os::Instant now);
  [[nodiscard]] Message dreq() const;
  void give_up(Verdict verdict, os::Instant now);
  void end_with(Message refusal, os::Instant now);
  void end_by_peer(rdma_cm_event_type event, int status, const Message* cause, os::Instant now);
  void rest(State next);
  void end(os::Instant now);

  Output& output_;
  const uint32_t id_;
  const os::Duration first_pause_;
  State state_ = State::kIdle;
  bool lookup_ = false;
  bool disconnect_wanted_ = false;
  bool was_established_ = false;
  bool sent_rep_ = false;
  bool heard_mra_ = false;
  uint32_t peer_id_ = 0;
  uint32_t peer_qpn_ = 0;
  uint32_t qpn_ = 0;
  uint64_t guid_ = 0;
  uint64_t transaction_ = 0;
  std::optional<Message> last_;  // The message to retransmit.
  os::Duration timeout_{};       // How long an answer may take, with all retries.
  os::Duration pause_{};
  os::Instant retransmit_at_ = os::kNever;
  os::Instant deadline_ = os::kNever;
};

}  // namespace hv::cm
