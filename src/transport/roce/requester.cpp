#include "transport/roce/requester.hpp"

namespace hv::roce {
namespace {

using namespace std::chrono_literals;
using device::Outcome;
using Kind = Packet::Kind;

// A read is asked for in parts of this size, since its responses have no window of their own. A
// repeat ends where the original did, which is how a responder knows it for one.
constexpr uint32_t kReadPart = 64 << 10;
constexpr uint32_t kAckInterval = 16;

Outcome silence() { return Outcome::unanswered({Reason::kNoAnswer, "dest_qp_num"}); }

Outcome outcome_of(uint8_t syndrome) {
  const ibv_wc_status status = syndrome == kInvalidRequestNak ? IBV_WC_REM_INV_REQ_ERR
                               : syndrome == kAccessNak       ? IBV_WC_REM_ACCESS_ERR
                               : syndrome == kOperationNak    ? IBV_WC_REM_OP_ERR
                                                              : IBV_WC_BAD_RESP_ERR;
  return Outcome::failed(status, {Reason::kNak, "syndrome", syndrome});
}

uint32_t length_of(const ibv_send_wr& wr) {
  return static_cast<uint32_t>(std::min<uint64_t>(queue::total_length(wr), device::kMaxMessage));
}

}  // namespace

uint32_t Requester::packets(const ibv_send_wr& wr) const {
  return device::packets_of(length_of(wr), static_cast<uint8_t>(attr_.path_mtu));
}

void Requester::fail(const Outcome& outcome) {
  failed_ = true;
  retry_at_ = os::kNever;
  timer_.reset();
  host_.finish_oldest(outcome);
}

void Requester::push(os::Instant now, bool may_start) {
  if (highest_ == 0) oldest_ = acked_ = next_ = highest_ = sending_from_ = 1U << 24 | attr_.sq_psn;
  while (!failed_ && !paused_ && (may_start || sending_from_ < highest_)) {
    const ibv_send_wr* wr = host_.request(sending_);
    if (!wr || !send_next(*wr, now)) break;
  }
  if (failed_ || paused_ || acked_ == highest_) return;
  timer_.note(silence(), attr_, now);
  if (retry_at_ == os::kNever) {
    // Early repeats do not count as retries, but none comes later than hardware's would.
    retry_at_ = now + std::min(window_.patience(), device::ack_timeout(attr_));
  }
}

bool Requester::send_next(const ibv_send_wr& wr, os::Instant now) {
  const uint32_t mtu = device::mtu_bytes(attr_.path_mtu);
  const uint32_t length = length_of(wr);
  const uint32_t count = packets(wr);
  const auto index = static_cast<uint32_t>(next_ - sending_from_);
  const uint32_t offset = index * mtu;
  const bool answered = device::is_answered(wr.opcode);
  const bool reads = wr.opcode == IBV_WR_RDMA_READ;
  const uint32_t part = kReadPart / mtu;
  const uint32_t step = reads ? std::min(count - index, part - index % part) : answered ? count : 1;
  if ((in_flight() > 0 && in_flight() + step > window_.size()) ||
      (answered && fetch_count_ >= std::max<uint32_t>(attr_.max_rd_atomic, 1)) ||
      (index == 0 && (wr.send_flags & IBV_SEND_FENCE) && fetch_count_ > 0)) {
    return false;
  }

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
  header.psn = next_ & device::kPsnMask;
  header.wants_ack =
      header.last || index % kAckInterval == kAckInterval - 1 || in_flight() + 1 >= window_.size();
  if (const Outcome sent = host_.transmit(header, wr, reads ? 0 : offset, size); !sent.done()) {
    // Its error waits for its turn.
    if (sent.kind == Outcome::Kind::kFailed && sending_ == 0) fail(sent);
    if (!failed_) retry_at_ = std::min(retry_at_, now + 1ms);
    return false;
  }

  next_ += step;
  if (answered) fetches_[fetch_count_++] = next_;
  if (next_ > highest_) {
    if (timed_ == 0 && header.wants_ack) timed_ = next_, timed_since_ = now;
    highest_ = next_;
    attr_.sq_psn = highest_ & device::kPsnMask;
  }
  if (index + step == count) ++sending_, sending_from_ = next_;
  return true;
}

void Requester::go_back() {
  next_ = acked_;
  sending_ = fetch_count_ = 0;
  sending_from_ = oldest_;
  timed_ = 0;
}

void Requester::advance(Psn end, const ibv_send_wr& wr, os::Instant now) {
  if (in_flight() * 2 >= window_.size()) window_.acknowledged(static_cast<uint32_t>(end - acked_));
  window_.heard();
  acked_ = end;
  if (timed_ != 0 && acked_ >= timed_) window_.measured(now - timed_since_), timed_ = 0;
  if (fetch_count_ > 0 && fetches_[0] <= acked_) {
    std::shift_left(fetches_.begin(), fetches_.begin() + fetch_count_--, 1);
  }
  gap_noted_ = paused_ = false;
  rnr_pause_ = {};
  retry_at_ = os::kNever;
  timer_.reset();

  const bool finished = acked_ == oldest_ + packets(wr);
  if (finished) oldest_ = acked_;
  // An answer to the first sending can overtake a repeat.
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
    if (device::is_answered(wr->opcode)) {
      // Its response was lost, and everything behind that will say so again.
      if (!std::exchange(gap_noted_, true)) receive_nak(kSequenceNak, now);
      return false;
    }
    advance(std::min(end, oldest_ + packets(*wr)), *wr, now);
  }
  return true;
}

void Requester::receive(const Packet& packet, os::Instant now) {
  const int32_t ahead = psn_distance(packet.psn, acked_ & device::kPsnMask);
  if (failed_ || ahead < 0 || acked_ + ahead >= highest_) return;
  const bool positive = packet.kind == Kind::kAck && packet.syndrome <= kAck;
  if (!acknowledge(acked_ + ahead + (positive ? 1 : 0), now) || positive) return;
  if (packet.kind == Kind::kAck) return receive_nak(packet.syndrome, now);
  receive_response(packet, now);
}

void Requester::receive_response(const Packet& packet, os::Instant now) {
  const ibv_send_wr* wr = host_.request(0);
  if (!wr) return;
  const uint32_t mtu = device::mtu_bytes(attr_.path_mtu);
  const auto offset = static_cast<uint32_t>(acked_ - oldest_) * mtu;
  const bool atomic = device::is_atomic(wr->opcode);
  const size_t expected =
      wr->opcode == IBV_WR_RDMA_READ ? std::min(length_of(*wr) - offset, mtu) : 0;
  if (!device::is_answered(wr->opcode) || atomic != (packet.kind == Kind::kAtomicResponse) ||
      packet.payload.size() != expected) {
    return fail(Outcome::failed(IBV_WC_BAD_RESP_ERR,
                                {Reason::kBadLength, "response", packet.payload.size(), expected}));
  }
  const Bytes bytes = atomic ? std::as_bytes(std::span(&packet.swap_add, 1)) : packet.payload;
  const Outcome placed = bytes.empty() ? Outcome{} : host_.place(*wr, offset, bytes);
  if (placed.kind == Outcome::Kind::kFailed) return fail(placed);
  if (placed.done()) advance(acked_ + 1, *wr, now);
}

void Requester::receive_nak(uint8_t syndrome, os::Instant now) {
  if (syndrome == kSequenceNak) {
    if (acked_ >= recovered_at_) window_.lost();
    recovered_at_ = highest_;
    if (paused_) return;
    host_.note_retry(silence());
    go_back();
    return;
  }
  if (syndrome / 32 != kRnrNak / 32) return fail(outcome_of(syndrome));
  if (paused_) return;
  const Outcome not_ready = Outcome::not_ready(syndrome % 32);
  const os::Instant deadline = timer_.note(not_ready, attr_, now);
  if (now >= deadline) return fail(not_ready);
  // The timer, which is 655 ms through the CM, limits the waiting. We look again much sooner.
  rnr_pause_ = std::min<os::Duration>(std::max<os::Duration>(2 * rnr_pause_, 250us),
                                      device::rnr_delay(not_ready.rnr_timer));
  host_.note_retry(not_ready);
  paused_ = true;
  retry_at_ = std::min(now + rnr_pause_, deadline);
  window_.lost();
  go_back();
}

void Requester::expire(os::Instant now) {
  if (now < due()) return;
  if (now >= timer_.ack_deadline()) return fail(silence());
  retry_at_ = os::kNever;
  if (std::exchange(paused_, false) || acked_ == highest_) return;
  gap_noted_ = false;
  host_.note_retry(silence());
  window_.timed_out();
  go_back();
}

}  // namespace hv::roce
