#include "cm/connection.hpp"

#include <cerrno>

namespace hv::cm {
namespace {

using namespace std::chrono_literals;

// Repeats come sooner than the protocol asks, which peers take as they take any repeat. They also
// find out within a second that a listener on this host has died.
constexpr os::Duration kLongestPause = 500ms;
// A request looks for a listener until its pause has grown to this, which takes about as long. A
// client here overtakes a server that is about to listen, as on hardware it would not.
constexpr os::Duration kSearch = 250ms;
constexpr os::Duration kTimewait = 512ms;
// What Linux uses: 4.3 s for each of 16 tries, and 69 s after an MRA.
constexpr uint8_t kResponseTimeout = 20;
constexpr uint8_t kMaxRetries = 15;
constexpr uint8_t kServiceTimeout = 24;

constexpr os::Duration duration_of(uint8_t timeout) {
  return os::Duration(int64_t{4096} << std::min(timeout, kServiceTimeout));
}

}  // namespace

void Connection::send(Message message) {
  if (message.kind != Kind::kSidrRep) message.local_id = id_;
  message.remote_id = peer_id_;
  if (message.transaction == 0) message.transaction = transaction_;
  if (message.kind != Kind::kMra && message.kind != Kind::kDrep) last_ = message;
  output_.send(message);
}

void Connection::send_until_answered(State next, const Message& message, os::Instant now) {
  state_ = next;
  pause_ = first_pause_;
  repeat_at_ = now + pause_;
  deadline_ = now + patience_;
  send(message);
}

void Connection::rest(State next) {
  state_ = next;
  repeat_at_ = deadline_ = os::kNever;
}

void Connection::end(os::Instant now) {
  rest(State::kTimewait);
  deadline_ = now + kTimewait;
}

bool Connection::connect(const Message& request, os::Instant now) {
  if (state_ != State::kIdle) return false;
  lookup_ = request.kind == Kind::kSidrReq;
  transaction_ = uint64_t{id_} << 32 | 1;
  patience_ = (kMaxRetries + 1) * duration_of(kResponseTimeout);
  Message timed = request;
  if (!lookup_) {
    timed.sender_timeout = timed.receiver_timeout = kResponseTimeout;
    timed.max_retries = kMaxRetries;
  }
  send_until_answered(State::kRequested, timed, now);
  return true;
}

bool Connection::accept(const Message& reply, os::Instant now) {
  if (state_ != State::kAsked) return false;
  if (lookup_) {
    send(reply);
    end(now);
  } else {
    send_until_answered(State::kAccepted, reply, now);
  }
  return true;
}

bool Connection::reject(Message refusal, os::Instant now) {
  if (state_ != State::kAsked && state_ != State::kAnswered) return false;
  refusal.subject = state_ == State::kAsked ? kAboutReq : kAboutRep;
  send(refusal);
  end(now);
  return true;
}

bool Connection::establish() {
  if (state_ != State::kAnswered) return false;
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
  if (state_ != State::kAccepted) return false;
  become_established(nullptr, now);
  return true;
}

bool Connection::disconnect(os::Instant now) {
  if (lookup_ || state_ == State::kIdle) return false;
  disconnect_wanted_ = state_ == State::kAccepted;
  if (state_ != State::kEstablished) return true;
  const Message dreq{.kind = Kind::kDreq, .transaction = uint64_t{id_} << 32 | 2, .qpn = peer_qpn_};
  send_until_answered(State::kDisconnecting, dreq, now);
  return true;
}

void Connection::send_refusal(Verdict verdict) {
  if (!lookup_) {
    const Subject subject = state_ == State::kAsked      ? kAboutReq
                            : state_ == State::kAnswered ? kAboutRep
                                                         : kAboutOther;
    send({.kind = Kind::kRej, .subject = subject, .verdict = verdict});
  } else if (state_ == State::kAsked) {
    send({.kind = Kind::kSidrRep, .verdict = kSidrRejected});
  }
}

void Connection::abandon(os::Instant now) {
  if (state_ == State::kIdle) {
    rest(State::kClosed);
  } else if (state_ == State::kEstablished) {
    disconnect(now);
  } else if (state_ < State::kEstablished) {
    send_refusal(state_ == State::kRequested ? kTimedOut : kConsumerReject);
    end(now);
  }
}

bool Connection::searching() const { return state_ == State::kRequested && pause_ < kSearch; }

void Connection::receive(const Message& message, os::Instant now) {
  if (is_request(message.kind)) return receive_request(message);
  if (state_ == State::kIdle || lookup_ != (message.kind == Kind::kSidrRep)) return;
  // A REJ from a node that had no listener, or that has forgotten us, names no id of its own.
  if (peer_id_ != 0 && message.local_id != peer_id_ && message.local_id != 0) return;
  const bool nobody = message.kind == Kind::kRej
                          ? message.verdict == kInvalidServiceId
                          : message.kind == Kind::kSidrRep && message.verdict == kSidrUnsupported;
  if (nobody && searching()) return;
  const bool waiting = state_ == State::kRequested || state_ == State::kAccepted;
  switch (message.kind) {
    case Kind::kMra:
      if (!waiting || (message.subject == kAboutReq) != (state_ == State::kRequested)) break;
      // A peer cannot keep us waiting for ever: only its first MRA counts.
      if (pause_ <= kLongestPause)
        deadline_ = now + duration_of(message.sender_timeout) + patience_;
      pause_ = duration_of(kResponseTimeout);
      repeat_at_ = now + pause_;
      break;
    case Kind::kRej:
      if (state_ >= State::kTimewait) break;
      output_.report(
          state_ == State::kDisconnecting ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_REJECTED,
          state_ == State::kDisconnecting ? 0 : message.verdict, &message);
      last_.reset();
      end(now);
      break;
    case Kind::kRtu:
      if (state_ == State::kAccepted) become_established(&message, now);
      break;
    case Kind::kDreq:
      receive_dreq(message, now);
      break;
    case Kind::kDrep:
      if (state_ != State::kDisconnecting) break;
      output_.report(RDMA_CM_EVENT_DISCONNECTED, 0, &message);
      end(now);
      break;
    default:
      receive_reply(message, now);
  }
}

void Connection::receive_request(const Message& request) {
  if (state_ == State::kIdle) {
    state_ = State::kAsked;
    lookup_ = request.kind == Kind::kSidrReq;
    peer_id_ = request.local_id;
    peer_qpn_ = request.qpn;
    transaction_ = request.transaction;
    patience_ =
        (request.max_retries + 1) * duration_of(std::min(request.sender_timeout, kResponseTimeout));
    output_.report(RDMA_CM_EVENT_CONNECT_REQUEST, 0, &request);
  } else if (state_ == State::kAsked) {
    if (!lookup_) send({.kind = Kind::kMra, .sender_timeout = kServiceTimeout});
  } else if (last_ && last_->kind != Kind::kDreq) {
    output_.send(*last_);
  }
}

void Connection::receive_reply(const Message& reply, os::Instant now) {
  if (state_ == State::kRequested && lookup_) {
    output_.report(
        reply.verdict == kSidrAccepted ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_UNREACHABLE,
        reply.verdict, &reply);
    end(now);
  } else if (state_ == State::kRequested) {
    peer_id_ = reply.local_id;
    peer_qpn_ = reply.qpn;
    rest(State::kAnswered);
    output_.report(RDMA_CM_EVENT_CONNECT_RESPONSE, 0, &reply);
  } else if (state_ == State::kAnswered) {
    send({.kind = Kind::kMra, .sender_timeout = kServiceTimeout, .subject = kAboutRep});
  } else if (last_ && (last_->kind == Kind::kRtu || last_->kind == Kind::kRej)) {
    if (peer_id_ == 0) peer_id_ = reply.local_id;
    send(*last_);
  }
}

void Connection::receive_dreq(const Message& dreq, os::Instant now) {
  if (state_ < State::kAnswered || state_ == State::kAsked) return;
  // Only a peer that was established disconnects, so its RTU was lost.
  disconnect_wanted_ = false;
  if (state_ == State::kAccepted) become_established(nullptr, now);
  send({.kind = Kind::kDrep, .transaction = dreq.transaction});
  if (state_ >= State::kTimewait) return;
  output_.report(RDMA_CM_EVENT_DISCONNECTED, 0, &dreq);
  end(now);
}

void Connection::expire(os::Instant now) {
  if (now < due()) return;
  if (now < deadline_) {
    if (pause_ < kLongestPause) pause_ = std::min(2 * pause_, kLongestPause);
    repeat_at_ = now + pause_;
    if (last_) output_.send(*last_);
  } else if (state_ == State::kTimewait) {
    rest(State::kClosed);
    if (was_established_) output_.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, nullptr);
  } else {
    const bool disconnecting = state_ == State::kDisconnecting;
    if (!disconnecting) send_refusal(kTimedOut);
    output_.report(disconnecting ? RDMA_CM_EVENT_DISCONNECTED : RDMA_CM_EVENT_UNREACHABLE,
                   -ETIMEDOUT, nullptr);
    end(now);
  }
}

void Connection::lose_peer(os::Instant now) {
  if (state_ == State::kIdle || state_ >= State::kTimewait) return;
  if (searching()) return;
  // What its kernel would have sent.
  if (state_ >= State::kEstablished) {
    output_.report(RDMA_CM_EVENT_DISCONNECTED, 0, nullptr);
  } else if (lookup_) {
    output_.report(RDMA_CM_EVENT_UNREACHABLE, kSidrUnsupported, nullptr);
  } else {
    output_.report(RDMA_CM_EVENT_REJECTED,
                   state_ == State::kRequested ? kInvalidServiceId : kConsumerReject, nullptr);
  }
  last_.reset();
  end(now);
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
  return Message{.kind = Kind::kDrep,
                 .transaction = message.transaction,
                 .local_id = message.remote_id,
                 .remote_id = message.local_id};
}

}  // namespace hv::cm
