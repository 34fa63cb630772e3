// One end of a connection, or of a SIDR lookup: the CM's state machine. It does no I/O and reads no
// clock. Messages may be lost, repeated and reordered.
#pragma once

#include <rdma/rdma_cma.h>

#include "cm/message.hpp"
#include "os/clock.hpp"

namespace hv::cm {

class Connection {
 public:
  enum class State {
    kIdle,
    kReqSent,  // The active side, until the REP;
    kRepRcvd,  // and until its user has readied the QP.
    kReqRcvd,  // The passive side, until its user decides;
    kRepSent,  // and until the RTU.
    kEstablished,
    kDreqSent,
    kRejSent,   // Over for its user, but the peer has been sent a REP, and may be established.
    kTimewait,  // Over, but still answering retransmissions.
    kClosed,
  };

  class Output {
   public:
    virtual ~Output() = default;
    virtual void send(const Message& message) = 0;
    // `cause` is the peer's message, if there was one.
    virtual void report(rdma_cm_event_type event, int status, const Message* cause) = 0;
  };

  // `pause` is how soon an unanswered message is first repeated. It doubles from there.
  Connection(Output& output, uint32_t id, os::Duration pause)
      : output_(output), id_(id), first_pause_(pause) {}

  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] uint32_t id() const { return id_; }
  [[nodiscard]] uint32_t peer_id() const { return peer_id_; }
  [[nodiscard]] bool awaits_answer_to(Kind kind) const {
    return retransmit_at_ != os::kNever && last_ && last_->kind == kind;
  }
  // That of the peer's REQ, if we have sent it a REP.
  [[nodiscard]] std::optional<uint64_t> accepted_transaction() const {
    return sent_rep_ ? std::optional(transaction_) : std::nullopt;
  }
  // It has ended the connection, and awaits the peer's DREP.
  [[nodiscard]] bool ending() const {
    return state_ == State::kDreqSent || state_ == State::kRejSent;
  }
  // When to call expire().
  [[nodiscard]] os::Instant due() const { return std::min(retransmit_at_, deadline_); }

  // The user's calls, which are false in the wrong state. They fill in the messages' ids.
  bool connect(const Message& request, os::Instant now);
  bool accept(const Message& reply, os::Instant now);
  bool reject(const Message& refusal, os::Instant now);
  bool establish();
  // The passive QP has had a packet, which is as good as the RTU.
  bool notify(os::Instant now);
  bool disconnect(os::Instant now);
  // The user has destroyed its id, so the peer is told whatever ends the connection.
  void abandon(os::Instant now);

  void receive(const Message& message, os::Instant now);
  void expire(os::Instant now);
  // The peer's process is known to be gone, or never to have been there. A request that is young
  // and unanswered goes on, so say it again at each repeat.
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
  std::optional<Message> last_;  // What a repeat sends again.
  os::Duration timeout_{};       // How long an answer may take, with all retries.
  os::Duration pause_{};
  os::Instant retransmit_at_ = os::kNever;
  os::Instant deadline_ = os::kNever;
};

}  // namespace hv::cm
