#include "transport/roce/requester.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;
using Kind = Packet::Kind;

// A READ is requested in parts of this size, since nothing paces the responses to one request. A
// responder accepts a duplicate READ only if it has answered all of its PSNs, so a retransmit never
// ends beyond the original part. A probe requests one packet, and no more until that is answered.
constexpr uint32_t kReadPart = 64 << 10;
constexpr uint32_t kAckInterval = 16;
constexpr uint32_t kLargestBackoff = 128;

Outcome silence() { return Outcome::unanswered({Reason::kNoAnswer, "dest_qp_num"}); }

Outcome outcome_of(uint8_t syndrome) {
  const ibv_wc_status status = syndrome == kInvalidRequestNak ? IBV_WC_REM_INV_REQ_ERR
                               : syndrome == kAccessNak       ? IBV_WC_REM_ACCESS_ERR
                               : syndrome == kOperationNak    ? IBV_WC_REM_OP_ERR
                                                              : IBV_WC_BAD_RESP_ERR;
  return Outcome::failed(status, {Reason::kNak, "syndrome", syndrome});
}

uint32_t length_of(const ibv_send_wr& wr) {
  return static_cast<uint32_t>(std::min<uint64_t>(queue::total_length(wr), kMaxMessage));
}

}  // namespace

uint32_t Requester::packets(const ibv_send_wr& wr) const {
  return transport::packets_of(length_of(wr), static_cast<uint8_t>(attr_.path_mtu));
}

void Requester::stop() {
  stopped_ = true;
  retry_at_ = push_at_ = os::kNever;
  congestion_.settle(host_, 0, false);
}

void Requester::fail(const Outcome& outcome) {
  stop();
  // Other QPs may be waiting for the room in the cwnd. A posting thread cannot give them turns, so
  // the timer does.
  push_at_ = os::Instant();
  host_.finish_oldest(outcome);
}

void Requester::push(os::Instant now, bool may_start) {
  if (highest_ == 0) oldest_ = acked_ = next_ = highest_ = sending_from_ = 1U << 24 | attr_.sq_psn;
  push_at_ = os::kNever;
  Turn turn;
  while (!stopped_ && !paused_ && (may_start || sending_from_ < highest_)) {
    const ibv_send_wr* wr = host_.request(sending_);
    if (!wr || !send_next(*wr, turn, now)) break;
  }
  if (stopped_) return;

  uint32_t charged = in_flight();
  if (charged == 0) {
    if (turn.blocked) push_at_ = overdue_at(now);
  } else {
    if (retry_at_ == os::kNever) start_rto(now);
    // A probe leaves the network within one RTO, although its QP backs off for longer.
    const os::Instant gone = host_.probing() ? sent_at_ + congestion_.rto() : os::kNever;
    if (now < gone) push_at_ = gone;
    if (now >= gone) charged = 0;
  }
  congestion_.settle(host_, charged, turn.blocked);
}

void Requester::start_rto(os::Instant now) {
  timer_.resume(now);
  // No retransmit comes later than an adapter's would.
  const os::Duration rto = std::min(
      {congestion_.rto() * backoff_, Congestion::kLongestRto, transport::ack_timeout(attr_)});
  retry_at_ = std::min(now + rto, timer_.note(silence(), attr_, now));
}

// Only RTOs free a lane whose peers are gone, so thousands of QPs would take long to use up their
// retries in turn. Once the lane has been silent for an adapter's time-out, each waiting QP sends a
// probe out of turn. Returns when this QP does.
os::Instant Requester::overdue_at(os::Instant now) const {
  const auto period = std::clamp<os::Duration>(transport::ack_timeout(attr_), 64ms, 1s);
  const os::Instant silent = std::min(congestion_.unanswered_since(host_), now) + period;
  const os::Instant waited = blocked_since_ + (backoff_ == kLargestBackoff ? 0ms : period);
  // The probes are spread out, so that a peer which was only slow answers the first, and the rest
  // are not sent.
  const uint32_t place = attr_.dest_qp_num * 0x9e3779b9U >> 22;
  return std::max(silent, waited) + period * place / 4096;
}

bool Requester::has_allowance(Turn& turn, os::Instant now) {
  if (turn.allowance == 0) turn.allowance = congestion_.request(host_, in_flight(), now);
  if (turn.allowance > 0) return true;
  blocked_since_ = std::min(blocked_since_, now);
  turn.blocked = in_flight() > 0 || now < overdue_at(now);
  if (turn.blocked) return false;
  turn.allowance = 1;
  start_slowly();
  backoff_ = kLargestBackoff;
  return true;
}

bool Requester::send_next(const ibv_send_wr& wr, Turn& turn, os::Instant now) {
  const uint32_t mtu = mtu_bytes(attr_.path_mtu);
  const uint32_t length = length_of(wr);
  const uint32_t count = packets(wr);
  const auto index = static_cast<uint32_t>(next_ - sending_from_);
  const uint32_t offset = index * mtu;
  const bool answered = is_answered(wr.opcode);
  const bool reads = wr.opcode == IBV_WR_RDMA_READ;
  if (in_flight() >= limit() ||
      (answered && fetch_count_ >= std::max<uint32_t>(attr_.max_rd_atomic, 1)) ||
      (index == 0 && (wr.send_flags & IBV_SEND_FENCE) && fetch_count_ > 0) ||
      !has_allowance(turn, now)) {
    return false;
  }

  const uint32_t part = host_.probing() ? 1 : kReadPart / mtu;
  const uint32_t step = reads ? std::min(count - index, part - index % part) : answered ? count : 1;
  Packet header = request_header(wr, type_, length);
  uint32_t size = wr.opcode == IBV_WR_ATOMIC_WRITE ? 8 : 0;
  if (reads) {
    header.address += offset;
    header.length = std::min(length - offset, step * mtu);
  } else if (!answered) {
    header = segment_of(header, index, count);
    size = std::min(length - offset, mtu);
  }
  header.qpn = attr_.dest_qp_num;
  header.psn = next_ & kPsnMask;
  header.wants_ack = header.last || index % kAckInterval == kAckInterval - 1 ||
                     turn.allowance == 1 || in_flight() + 1 == limit();
  if (const Outcome sent = host_.transmit(header, wr, reads ? 0 : offset, size); !sent.done()) {
    // A local error is reported only when its WR is the oldest.
    if (sending_ == 0) fail(sent);
    return false;
  }

  turn.allowance -= std::min(turn.allowance, step);
  sent_at_ = now;
  blocked_since_ = os::kNever;
  if (next_ < highest_) {
    timed_ = 0;  // Karn's rule: the ACK of a retransmit gives no RTT sample.
  } else if (timed_ == 0 && header.wants_ack) {
    timed_ = next_ + 1, timed_since_ = now;
  }
  next_ += step;
  if (answered) fetches_[fetch_count_++] = next_;
  if (next_ > highest_) {
    highest_ = next_;
    attr_.sq_psn = highest_ & kPsnMask;
  }
  if (index + step == count) ++sending_, sending_from_ = next_;
  return true;
}

void Requester::start_slowly() {
  limit_ = 1;
  host_.start_probing();
}

void Requester::go_back() {
  next_ = acked_;
  sending_ = fetch_count_ = 0;
  sending_from_ = oldest_;
}

void Requester::advance(Psn end, const ibv_send_wr& wr, os::Instant now) {
  const auto acknowledged = static_cast<uint32_t>(end - std::exchange(acked_, end));
  congestion_.acknowledged(host_, acknowledged, now);
  limit_ = std::min(limit_ + acknowledged, Congestion::kLargestCwnd);
  if (timed_ != 0 && acked_ >= timed_) {
    congestion_.measured(now - timed_since_);
    timed_ = 0;
    backoff_ = 1;
  }
  if (fetch_count_ > 0 && fetches_[0] <= acked_) {
    std::shift_left(fetches_.begin(), fetches_.begin() + fetch_count_--, 1);
  }
  gap_noted_ = paused_ = false;
  rnr_pause_ = {};
  retry_at_ = os::kNever;
  timer_.reset();

  const bool finished = acked_ == oldest_ + packets(wr);
  if (finished) oldest_ = acked_;
  // An ACK of the original packets can arrive while they are being retransmitted.
  if (next_ <= acked_) {
    go_back();
  } else if (finished) {
    --sending_;
  }
  if (finished) host_.finish_oldest({});
}

bool Requester::acknowledge(Psn end, os::Instant now) {
  while (acked_ < end) {
    const ibv_send_wr* wr = host_.request(0);
    if (!wr) return false;
    if (is_answered(wr->opcode)) {
      // The ACK is beyond a READ or atomic whose response was lost. Every later ACK shows the same
      // gap, so retransmit only once.
      if (!std::exchange(gap_noted_, true)) receive_nak(kSequenceNak, now);
      return false;
    }
    advance(std::min(end, oldest_ + packets(*wr)), *wr, now);
  }
  return true;
}

void Requester::receive(const Packet& packet, os::Instant now) {
  const int32_t ahead = psn_distance(packet.psn, acked_ & kPsnMask);
  if (stopped_ || ahead < 0 || acked_ + ahead >= highest_) return;
  congestion_.answered(host_);
  const bool positive = packet.kind == Kind::kAck && packet.syndrome <= kAck;
  if (!acknowledge(acked_ + ahead + (positive ? 1 : 0), now) || positive) return;
  if (packet.kind == Kind::kAck) return receive_nak(packet.syndrome, now);
  receive_response(packet, now);
}

void Requester::receive_response(const Packet& packet, os::Instant now) {
  const ibv_send_wr* wr = host_.request(0);
  if (!wr) return;
  const uint32_t mtu = mtu_bytes(attr_.path_mtu);
  const auto offset = static_cast<uint32_t>(acked_ - oldest_) * mtu;
  const bool atomic = is_atomic(wr->opcode);
  const size_t expected =
      wr->opcode == IBV_WR_RDMA_READ ? std::min(length_of(*wr) - offset, mtu) : 0;
  if (!is_answered(wr->opcode) || atomic != (packet.kind == Kind::kAtomicResponse) ||
      packet.payload.size() != expected) {
    return fail(Outcome::failed(IBV_WC_BAD_RESP_ERR,
                                {Reason::kBadLength, "response", packet.payload.size(), expected}));
  }
  const Bytes bytes = atomic ? std::as_bytes(std::span(&packet.swap_add, 1)) : packet.payload;
  const Outcome placed = bytes.empty() ? Outcome{} : host_.place(*wr, offset, bytes);
  placed.done() ? advance(acked_ + 1, *wr, now) : fail(placed);
}

void Requester::receive_nak(uint8_t syndrome, os::Instant now) {
  if (syndrome / 32 == kRnrNak / 32) return receive_rnr_nak(syndrome % 32, now);
  if (syndrome != kSequenceNak) return fail(outcome_of(syndrome));
  if (acked_ >= recovered_at_) congestion_.lost(sent_at_, now);
  recovered_at_ = highest_;
  if (in_flight() > 0) retry(now);
}

void Requester::receive_rnr_nak(uint8_t timer, os::Instant now) {
  const ibv_send_wr* wr = host_.request(0);
  if (paused_ || !wr) return;
  // For a WR that uses no receive, an RNR NAK means that the responder is busy. Such retries have
  // no limit, as on the local link.
  const bool receives = is_send(wr->opcode) || has_immediate(wr->opcode);
  const Outcome why = receives ? Outcome::not_ready(timer) : Outcome::busy();
  const os::Instant deadline = timer_.note(why, attr_, now);
  if (now >= deadline) return fail(why);
  if (receives) host_.note_retry(why);
  // The RNR timer, which the CM sets to 655 ms, only bounds the total wait. The retries come much
  // sooner.
  rnr_pause_ = std::min(std::max<os::Duration>(2 * rnr_pause_, 250us), transport::rnr_delay(timer));
  paused_ = true;
  retry_at_ = std::min(now + rnr_pause_, deadline);
  start_slowly();
  go_back();
}

// Retransmits, since the packets in flight have been lost. The retry timer stands still until they
// are sent again.
void Requester::retry(os::Instant now) {
  if (now >= timer_.note(silence(), attr_, now)) return fail(silence());
  host_.note_retry(silence());
  retry_at_ = os::kNever;
  go_back();
}

void Requester::expire(os::Instant now) {
  if (now < retry_at_) return;
  retry_at_ = os::kNever;
  if (std::exchange(paused_, false)) return;
  congestion_.timed_out(host_, sent_at_, now);
  start_slowly();
  backoff_ = std::min(2 * backoff_, kLargestBackoff);
  gap_noted_ = false;
  retry(now);
}

}  // namespace hv::roce
