// Stands between a QP's packets and its responder: it has each request executed once and in PSN
// order, and answers. It does no I/O and reads no clock.
#pragma once

#include "transport/roce/packet.hpp"

namespace hv::roce {

class Sequencer {
 public:
  // Its rules, memory and socket. On kBusy the requester must send the packet again, and on
  // kPending the host has kept it to give again. On kFailed the host has dealt with the QP, and the
  // status says which NAK to send.
  class Host {
   public:
    virtual ~Host() = default;
    // For a message's first packet, and a duplicate of a read's.
    virtual Outcome admit(const Packet& first) = 0;
    virtual Outcome reject(const transport::Nak& nak) = 0;
    // Holds a receive, if it does not yet, until complete().
    virtual Outcome take_receive() = 0;
    virtual Outcome fill_receive(uint32_t offset, Bytes bytes) = 0;
    virtual Outcome complete(const Packet& last, uint32_t length) = 0;
    virtual Outcome write(uint32_t rkey, uint64_t address, Bytes bytes) = 0;
    // An atomic, an atomic write or a flush.
    virtual Outcome execute(const Packet& packet, uint64_t& before) = 0;
    // Sends `size` registered bytes under `header`. It fills in the destination.
    virtual Outcome transmit(const Packet& header, uint32_t rkey = 0, uint64_t address = 0,
                             uint32_t size = 0) = 0;
  };

  Sequencer(Host& host, ibv_qp_type type, uint8_t mtu, uint32_t psn)
      : host_(host), type_(type), mtu_(mtu), expected_(psn) {}

  void receive(const Packet& packet);
  // In its place, for a reliable request that the host cannot look at yet.
  void put_off(const Packet& packet);

  [[nodiscard]] uint32_t expected_psn() const { return expected_; }
  // An ACK for all that has been executed.
  [[nodiscard]] Packet ack() const { return answer(Packet::Kind::kAck, expected_ - 1); }
  // And for the message that this packet is about to end.
  [[nodiscard]] Packet ack_for(const Packet& last) const {
    Packet next = answer(Packet::Kind::kAck, last.psn);
    next.msn = (next.msn + 1) & kMsnMask;
    return next;
  }
  // If an ACK has been asked for, how many packets it covers; and it is now the caller's to send.
  uint32_t take_delayed_ack() {
    return std::exchange(ack_due_, false) ? std::exchange(unacknowledged_, 0) : 0;
  }

 private:
  // The message that is under way.
  struct Message {
    bool sends;
    uint32_t rkey;
    uint64_t address;
    uint32_t length;
    uint32_t offset = 0;
  };

  struct Result {
    uint32_t psn = UINT32_MAX;
    uint64_t before = 0;
  };

  [[nodiscard]] Packet answer(Packet::Kind kind, uint32_t psn, uint8_t syndrome = kAck) const;
  [[nodiscard]] Fault out_of_place(const Packet& packet) const;
  void receive_unreliable(const Packet& packet);
  void receive_duplicate(const Packet& packet);
  Outcome execute(const Packet& packet);
  Outcome continue_message(const Packet& packet);
  Outcome answer_read(const Packet& packet);
  void answer_once(const Packet& packet, uint64_t before);
  void conclude(const Packet& packet, Outcome outcome);
  void refuse(const Outcome& outcome);

  Host& host_;
  const ibv_qp_type type_;
  const uint8_t mtu_;
  uint32_t expected_;
  uint32_t answering_ = 0;  // The PSN for a NAK: in a read, that of the response that failed.
  uint32_t msn_ = 0;
  std::optional<Message> message_;

  bool ack_due_ = false;
  uint32_t unacknowledged_ = 0;
  // After a NAK, what was in flight behind it is ignored: up to this far ahead, so far.
  std::optional<int32_t> ignored_;
  bool not_ready_ = false;   // For the expected packet, so a sequence NAK would only hurry it.
  uint32_t busy_tries_ = 0;  // Of the expected packet.

  // So that a duplicate gets the first answer, and does not run again. Newest first, as PSNs wrap.
  std::array<Result, kMaxRdAtomic> results_;
};

}  // namespace hv::roce
