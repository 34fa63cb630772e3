#include "cm/connection.hpp"

#include <cerrno>
#include <utility>

namespace hv::cm {
namespace {

using namespace std::chrono_literals;

// Messages are retransmitted sooner than the protocol asks. Peers treat them as any duplicate, and
// the death of a listener on this host is noticed within a second.
constexpr os::Duration kLongestPause = 500ms;
// A request that finds no listener is retransmitted until its pause has grown to this, which takes
// about as long in all. Connecting is so fast here that a client can overtake a server that is
// about to listen.
constexpr os::Duration kSearch = 250ms;
constexpr os::Duration kTimewait = 512ms;
// Linux's CM time-outs: 4.3 s for each of 16 tries, and 69 s after an MRA.
constexpr uint8_t kResponseTimeout = 20;
constexpr uint8_t kMaxRetries = 15;
constexpr uint8_t kServiceTimeout = 24;

constexpr os::Duration duration_of(uint8_t timeout) {
  return os::Duration(int64_t{4096} << std::min(timeout, kServiceTimeout));
}

Message drep_for(const Message& dreq) {
  return {.kind = Kind::kDrep,
          .transaction = dreq.transaction,
          .local_id = dreq.remote_id,
          .remote_id = dreq.local_id};
}

}  // namespace

void Connection::send(Message message) {
  if (message.kind != Kind::kSidrRep) message.local_id = id_;
  message.remote_id = peer_id_;
  if (message.transaction == 0) message.transaction = transaction_;
  if (message.kind != Kind::kMra) last_ = message;
  output_.send(message);
}

void Connection::send_until_answered(State next, const Message& message, os::Instant now) {
  state_ = next;
  heard_mra_ = false;
  pause_ = first_pause_;
  retransmit_at_ = now + pause_;
  deadline_ = now + timeout_;
  send(message);
}

void Connection::rest(State next) {
  state_ = next;
  retransmit_at_ = deadline_ = os::kNever;
}

void Connection::end(os::Instant now) {
  rest(State::kTimewait);
  deadline_ = now + kTimewait;
}

bool Connection::connect(const Message& request, os::Instant now) {
  if (state_ != State::kIdle) return false;
  lookup_ = request.kind == Kind::kSidrReq;
  transaction_ = uint64_t{id_} << 32 | 1;
  timeout_ = (kMaxRetries + 1) * duration_of(kResponseTimeout);
  qpn_ = request.qpn;
  guid_ = request.guid;
  Message timed = request;
  if (!lookup_) {
    timed.sender_timeout = timed.receiver_timeout = kResponseTimeout;
    timed.max_retries = kMaxRetries;
  }
  send_until_answered(State::kReqSent, timed, now);
  return true;
}

bool Connection::accept(const Message& reply, os::Instant now) {
  if (state_ != State::kReqRcvd) return false;
  if (lookup_) {
    send(reply);
    end(now);
  } else {
    sent_rep_ = true;
    qpn_ = reply.qpn;
    guid_ = reply.guid;
    send_until_answered(State::kRepSent, reply, now);
  }
  return true;
}

// The states that allow a reject are those of Linux's cm_send_rej_locked() and
// cm_send_sidr_rep_locked().
bool Connection::reject(const Message& refusal, os::Instant now) {
  if (state_ == State::kIdle || state_ >= State::kEstablished) return false;
  if (lookup_ && state_ != State::kReqRcvd) return false;
  end_with(refusal, now);
  return true;
}

bool Connection::establish() {
  if (state_ != State::kRepRcvd) return false;
  rest(State::kEstablished);
  was_established_ = true;
  send({.kind = Kind::kRtu});
  return true;
}

void Connection::become_established(const Message* cause, os::Instant now) {
  rest(State::kEstablished);
  was_established_ = true;
  output_.report(RDMA_CM_EVENT_ESTABLISHED, 0, cause);
  if (disconnect_wanted_) disconnect(now);
}

bool Connection::notify(os::Instant now) {
  if (state_ != State::kRepSent) return false;
  become_established(nullptr, now);
  return true;
}

bool Connection::disconnect(os::Instant now) {
  if (state_ == State::kIdle) return false;
  if (lookup_) return true;
  disconnect_wanted_ = state_ == State::kRepSent;
  if (state_ != State::kEstablished) return true;
  send_until_answered(State::kDreqSent, dreq(), now);
  return true;
}

Message Connection::dreq() const {
  return {.kind = Kind::kDreq,
          .transaction = uint64_t{id_} << 32 | 2,
          .local_id = id_,
          .remote_id = peer_id_,
          .qpn = peer_qpn_};
}

void Connection::give_up(Verdict verdict, os::Instant now) {
  if (lookup_ && state_ != State::kReqRcvd) return end(now);
  if (lookup_) return end_with({.kind = Kind::kSidrRep, .verdict = kSidrRejected}, now);
  Message refusal{.kind = Kind::kRej, .verdict = verdict};
  // Linux matches a time-out REJ to its connection by the sender's GUID (cm_acquire_rejected_id()).
  if (verdict == kTimedOut) {
    refusal.guid = guid_;
    refusal.ari_length = sizeof guid_;
  }
  end_with(refusal, now);
}

void Connection::end_with(Message refusal, os::Instant now) {
  refusal.subject = state_ == State::kReqRcvd   ? kAboutReq
                    : state_ == State::kRepRcvd ? kAboutRep
                                                : kAboutOther;
  // Nothing acknowledges a REJ. If it is lost, a peer that awaits an answer retransmits its REQ,
  // but a peer that has our REP stays silent. So each REJ to such a peer is retransmitted with a
  // DREQ, which the peer must answer.
  if (state_ == State::kRepSent) return send_until_answered(State::kRejSent, refusal, now);
  send(refusal);
  end(now);
}

// Ends the connection after the peer's message, death or silence. A user who has already rejected
// the connection gets no event.
void Connection::end_by_peer(rdma_cm_event_type event, int status, const Message* cause,
                             os::Instant now) {
  if (state_ != State::kRejSent) output_.report(event, status, cause);
  end(now);
}

void Connection::abandon(os::Instant now) {
  if (state_ == State::kIdle) {
    rest(State::kClosed);
  } else if (state_ == State::kEstablished) {
    disconnect(now);
  } else if (state_ < State::kEstablished) {
    give_up(state_ == State::kReqSent ? kTimedOut : kConsumerReject, now);
  }
}

bool Connection::searching() const { return state_ == State::kReqSent && pause_ < kSearch; }

void Connection::receive(const Message& message, os::Instant now) {
  if (is_request(message.kind)) return receive_request(message);
  if (state_ == State::kIdle || lookup_ != (message.kind == Kind::kSidrRep)) return;
  // A REJ from a node that had no listener, or that has forgotten us, names no id of its own.
  if (peer_id_ != 0 && message.local_id != peer_id_ && message.local_id != 0) return;
  const bool nobody = message.kind == Kind::kRej
                          ? message.verdict == kInvalidServiceId
                          : message.kind == Kind::kSidrRep && message.verdict == kSidrUnsupported;
  if (nobody && searching()) return;
  const bool waiting = state_ == State::kReqSent || state_ == State::kRepSent;
  switch (message.kind) {
    case Kind::kMra:
      if (!waiting || (message.subject == kAboutReq) != (state_ == State::kReqSent)) break;
      // A peer cannot keep us waiting for ever: only its first MRA counts.
      if (!std::exchange(heard_mra_, true))
        deadline_ = now + duration_of(message.sender_timeout) + timeout_;
      // An MRA does not slow the REP's retransmission, which is the only recovery from a lost RTU.
      if (state_ == State::kRepSent) break;
      pause_ = duration_of(kResponseTimeout);
      retransmit_at_ = now + pause_;
      break;
    case Kind::kRej:
      if (state_ >= State::kTimewait) break;
      last_.reset();
      end_by_peer(ending() ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_REJECTED,
                  ending() ? 0 : message.verdict, &message, now);
      break;
    case Kind::kRtu:
      if (state_ == State::kRepSent) become_established(&message, now);
      if (last_ && last_->kind == Kind::kRej) output_.send(*last_);
      break;
    case Kind::kDreq:
      receive_dreq(message, now);
      break;
    case Kind::kDrep:
      if (ending()) end_by_peer(RDMA_CM_EVENT_DISCONNECTED, 0, &message, now);
      break;
    default:
      receive_reply(message, now);
  }
}

void Connection::receive_request(const Message& request) {
  if (state_ == State::kIdle) {
    state_ = State::kReqRcvd;
    lookup_ = request.kind == Kind::kSidrReq;
    peer_id_ = request.local_id;
    peer_qpn_ = request.qpn;
    transaction_ = request.transaction;
    timeout_ =
        (request.max_retries + 1) * duration_of(std::min(request.sender_timeout, kResponseTimeout));
    output_.report(RDMA_CM_EVENT_CONNECT_REQUEST, 0, &request);
  } else if (state_ == State::kReqRcvd) {
    if (!lookup_) send({.kind = Kind::kMra, .sender_timeout = kServiceTimeout});
  } else if (last_ && last_->kind != Kind::kDreq) {
    output_.send(*last_);
  }
}

void Connection::receive_reply(const Message& reply, os::Instant now) {
  if (state_ == State::kReqSent && lookup_) {
    output_.report(
        reply.verdict == kSidrAccepted ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_UNREACHABLE,
        reply.verdict, &reply);
    end(now);
  } else if (state_ == State::kReqSent) {
    peer_id_ = reply.local_id;
    peer_qpn_ = reply.qpn;
    rest(State::kRepRcvd);
    output_.report(RDMA_CM_EVENT_CONNECT_RESPONSE, 0, &reply);
  } else if (state_ == State::kRepRcvd) {
    send({.kind = Kind::kMra, .sender_timeout = kServiceTimeout, .subject = kAboutRep});
  } else if (last_ && (last_->kind == Kind::kRtu || last_->kind == Kind::kRej)) {
    if (peer_id_ == 0) peer_id_ = reply.local_id;
    send(*last_);
  }
}

void Connection::receive_dreq(const Message& dreq, os::Instant now) {
  // As in Linux's cm_dreq_handler(), a DREQ for another QP is stale, and gets no answer.
  if (state_ < State::kRepRcvd || state_ == State::kReqRcvd || dreq.qpn != qpn_) return;
  // Only an established peer sends a DREQ, so a DREQ before the RTU means that the RTU was lost.
  disconnect_wanted_ = false;
  if (state_ == State::kRepSent) become_established(nullptr, now);
  output_.send(drep_for(dreq));
  if (state_ < State::kTimewait) end_by_peer(RDMA_CM_EVENT_DISCONNECTED, 0, &dreq, now);
}

void Connection::expire(os::Instant now) {
  if (now < due()) return;
  if (now < deadline_) {
    if (pause_ < kLongestPause) pause_ = std::min(2 * pause_, kLongestPause);
    retransmit_at_ = now + pause_;
    if (last_) output_.send(*last_);
    if (state_ == State::kRejSent) output_.send(dreq());
  } else if (state_ == State::kTimewait) {
    rest(State::kClosed);
    if (was_established_) output_.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, nullptr);
  } else if (ending()) {
    end_by_peer(RDMA_CM_EVENT_DISCONNECTED, -ETIMEDOUT, nullptr, now);
  } else {
    output_.report(RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT, nullptr);
    give_up(kTimedOut, now);
  }
}

void Connection::lose_peer(os::Instant now) {
  if (state_ == State::kIdle || state_ >= State::kTimewait) return;
  if (searching()) return;
  last_.reset();
  // Report the event that the dead process's kernel would have caused.
  if (state_ >= State::kEstablished) {
    end_by_peer(RDMA_CM_EVENT_DISCONNECTED, 0, nullptr, now);
  } else if (lookup_) {
    end_by_peer(RDMA_CM_EVENT_UNREACHABLE, kSidrUnsupported, nullptr, now);
  } else {
    end_by_peer(RDMA_CM_EVENT_REJECTED,
                state_ == State::kReqSent ? kInvalidServiceId : kConsumerReject, nullptr, now);
  }
}

Message Connection::refusal_of(const Message& request, Verdict verdict) {
  const bool lookup = request.kind == Kind::kSidrReq;
  return {.kind = lookup ? Kind::kSidrRep : Kind::kRej,
          .transaction = request.transaction,
          .remote_id = request.local_id,
          .service_id = lookup ? request.service_id : 0,
          .subject = request.kind == Kind::kRep ? kAboutRep : kAboutReq,
          .verdict = lookup ? kSidrUnsupported : verdict};
}

std::optional<Message> Connection::answer_stray(const Message& message) {
  if (is_request(message.kind)) return refusal_of(message, kInvalidServiceId);
  if (message.kind == Kind::kRep) return refusal_of(message, kInvalidCommId);
  if (message.kind != Kind::kDreq) return std::nullopt;
  return drep_for(message);
}

}  // namespace hv::cm
