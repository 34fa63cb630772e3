#include "transport/roce/sequencer.hpp"

namespace hv::roce {
namespace {

using Kind = Packet::Kind;

// The most response packets for one READ request, so that a request cannot hold the thread for
// long. The requester asks again for the rest.
constexpr uint32_t kMaxResponses = 8192;
// The RNR timer, 1.28 ms, for a request that cannot run yet.
constexpr uint8_t kBusyTimer = 14;
constexpr uint32_t kSilentTries = 3;

}  // namespace

Packet Sequencer::answer(Kind kind, uint32_t psn, uint8_t syndrome) const {
  return {.kind = kind,
          .type = type_,
          .psn = psn & kPsnMask,
          .syndrome = syndrome,
          .msn = msn_ & kMsnMask};
}

void Sequencer::receive(const Packet& packet) {
  answering_ = packet.psn;
  if (!is_reliable(type_)) return receive_unreliable(packet);
  const int32_t ahead = psn_distance(packet.psn, expected_);
  if (ahead < 0) return receive_duplicate(packet);
  if (ahead > 0) {
    // A gap is NAKed once. But if the PSNs have gone back, the requester has retransmitted, and the
    // expected packet was lost again.
    if (!not_ready_ && (!ignored_ || ahead <= *ignored_)) {
      host_.transmit(answer(Kind::kAck, expected_, kSequenceNak));
    }
    ignored_ = ahead;
    return;
  }
  conclude(packet, execute(packet));
}

void Sequencer::put_off(const Packet& packet) {
  answering_ = packet.psn;
  if (packet.psn == expected_) conclude(packet, Outcome::busy());
}

void Sequencer::conclude(const Packet& packet, Outcome outcome) {
  if (outcome.kind == Outcome::Kind::kPending) return;
  // Silence would use up the requester's retry_cnt, and an RNR NAK may use up its rnr_retry. So a
  // send or a write, which is seldom held up for long, first waits out a few RTOs.
  busy_tries_ = outcome.kind == Outcome::Kind::kBusy ? busy_tries_ + 1 : 0;
  if (busy_tries_ > (is_answered(packet.opcode) ? 0 : kSilentTries))
    outcome = Outcome::not_ready(kBusyTimer);
  not_ready_ = outcome.kind == Outcome::Kind::kNotReady || outcome.kind == Outcome::Kind::kBusy;
  ignored_.reset();
  if (!outcome.done()) refuse(outcome);
}

void Sequencer::refuse(const Outcome& outcome) {
  if (outcome.kind == Outcome::Kind::kBusy) return;
  const int syndrome = outcome.kind == Outcome::Kind::kNotReady   ? kRnrNak + outcome.rnr_timer % 32
                       : outcome.status == IBV_WC_REM_INV_REQ_ERR ? kInvalidRequestNak
                       : outcome.status == IBV_WC_REM_ACCESS_ERR  ? kAccessNak
                                                                  : kOperationNak;
  host_.transmit(answer(Kind::kAck, answering_, static_cast<uint8_t>(syndrome)));
}

void Sequencer::receive_unreliable(const Packet& packet) {
  // A message with a gap is dropped, and the next one may begin anywhere.
  if (packet.first || packet.psn != expected_) message_.reset();
  if (!packet.first && !message_) return;
  expected_ = packet.psn;
  const Outcome outcome = execute(packet);
  if (!outcome.done() && outcome.kind != Outcome::Kind::kPending) message_.reset();
}

void Sequencer::receive_duplicate(const Packet& packet) {
  if (packet.kind != Kind::kRequest) return;
  if (!is_answered(packet.opcode)) {
    ack_due_ |= packet.wants_ack;
    unacknowledged_ += packet.wants_ack;
  } else if (packet.opcode == IBV_WR_RDMA_READ) {
    // A duplicate READ may not reach PSNs that are still to come.
    const auto behind = static_cast<uint32_t>(-psn_distance(packet.psn, expected_));
    if (transport::packets_of(packet.length, mtu_) > behind) return;
    const Outcome outcome = host_.admit(packet);
    if (const Outcome sent = outcome.done() ? answer_read(packet) : outcome; !sent.done()) {
      refuse(sent);
    }
  } else if (const auto known = std::ranges::find(results_, packet.psn, &Result::psn);
             known != results_.end()) {
    answer_once(packet, known->before);
  }
}

Fault Sequencer::out_of_place(const Packet& packet) const {
  if (packet.kind != Kind::kRequest) return {Reason::kUnsupported, "opcode"};
  if (packet.first == message_.has_value() ||
      (message_ && message_->sends != is_send(packet.opcode))) {
    return {Reason::kBadValue, "opcode sequence"};
  }
  const size_t size = packet.payload.size();
  const uint32_t mtu = mtu_bytes(mtu_);
  if (size > mtu || (!packet.last && size != mtu)) {
    return {Reason::kMtuMismatch, "payload", size, mtu};
  }
  const uint64_t end = (message_ ? message_->offset : 0) + size;
  const bool bounded = is_write(packet.opcode) || packet.opcode == IBV_WR_ATOMIC_WRITE;
  const uint32_t length = message_ ? message_->length : packet.length;
  if (bounded && (packet.last ? end != length : end >= length)) {
    return {Reason::kBadLength, "DMA length", end, length};
  }
  if (packet.opcode == IBV_WR_ATOMIC_WRITE && size != 8)
    return {Reason::kBadLength, "length", size, 8};
  if (packet.opcode != newer::kWrFlush && std::max<uint64_t>(end, length) > kMaxMessage) {
    return {Reason::kBadLength, "longest", std::max<uint64_t>(end, length), kMaxMessage};
  }
  return {};
}

Outcome Sequencer::execute(const Packet& packet) {
  if (const Fault fault = out_of_place(packet))
    return host_.reject(transport::invalid_request(fault));
  if (packet.first) {
    if (const Outcome admitted = host_.admit(packet); !admitted.done()) return admitted;
  }
  if (!is_answered(packet.opcode)) return continue_message(packet);

  uint32_t packets = 1;
  if (packet.opcode == IBV_WR_RDMA_READ) {
    ++msn_;
    const Outcome sent = answer_read(packet);
    if (sent.kind == Outcome::Kind::kFailed) return sent;
    packets = transport::packets_of(packet.length, mtu_);
  } else {
    uint64_t before = 0;
    if (const Outcome executed = host_.execute(packet, before); !executed.done()) return executed;
    ++msn_;
    std::shift_right(results_.begin(), results_.end(), 1);
    results_.front() = {packet.psn, before};
    answer_once(packet, before);
  }
  // A response acknowledges all earlier requests.
  ack_due_ = false;
  unacknowledged_ = 0;
  expected_ = (expected_ + packets) & kPsnMask;
  return {};
}

Outcome Sequencer::continue_message(const Packet& packet) {
  // The message's state changes only when the whole packet has succeeded, so that the packet can be
  // tried again.
  Message message = message_.value_or(
      Message{is_send(packet.opcode), packet.rkey, packet.address, packet.length});
  const bool receives = message.sends || has_immediate(packet.opcode);
  Outcome outcome = receives ? host_.take_receive() : Outcome{};
  if (outcome.done()) {
    outcome = message.sends
                  ? host_.fill_receive(message.offset, packet.payload)
                  : host_.write(message.rkey, message.address + message.offset, packet.payload);
  }
  message.offset += static_cast<uint32_t>(packet.payload.size());
  if (outcome.done() && receives && packet.last) outcome = host_.complete(packet, message.offset);
  if (!outcome.done()) return outcome;

  message_ = packet.last ? std::nullopt : std::optional(message);
  msn_ += packet.last;
  expected_ = (expected_ + 1) & kPsnMask;
  ++unacknowledged_;
  ack_due_ |= packet.wants_ack && is_reliable(type_);
  return {};
}

Outcome Sequencer::answer_read(const Packet& packet) {
  const uint32_t mtu = mtu_bytes(mtu_);
  const uint32_t count = transport::packets_of(packet.length, mtu_);
  for (uint32_t index = 0; index < std::min(count, kMaxResponses); ++index) {
    const uint32_t offset = index * mtu;
    answering_ = packet.psn + index;
    const Outcome sent =
        host_.transmit(segment_of(answer(Kind::kResponse, answering_), index, count), packet.rkey,
                       packet.address + offset, std::min(packet.length - offset, mtu));
    if (!sent.done()) return sent;
  }
  return {};
}

void Sequencer::answer_once(const Packet& packet, uint64_t before) {
  Packet response =
      answer(is_atomic(packet.opcode) ? Kind::kAtomicResponse : Kind::kResponse, packet.psn);
  response.swap_add = before;
  host_.transmit(response);
}

}  // namespace hv::roce
