// The responder's half of the protocol, for RC, XRC, UC and UD.
#pragma once

#include "transport/roce/packet.hpp"

namespace hv::roce {

// Has each of a QP's requests executed once and in PSN order, and makes the ACKs, NAKs and
// responses. It does no I/O and reads no clock. The RX lock guards it.
class Sequencer {
 public:
  // The QP's rules, memory and socket, as the Sequencer needs them. After kBusy the requester must
  // retransmit the packet. After kPending the host has kept the packet, and passes it in again.
  // After kFailed the host has dealt with the QP, and the status says which NAK to send.
  class Host {
   public:
    virtual ~Host() = default;
    // Checks a message's first packet, or a duplicate READ request.
    virtual Outcome admit(const Packet& first) = 0;
    virtual Outcome reject(const transport::Nak& nak) = 0;
    // Takes a receive WQE, unless one is held already, and holds it until complete().
    virtual Outcome take_receive() = 0;
    virtual Outcome fill_receive(uint32_t offset, Bytes bytes) = 0;
    virtual Outcome complete(const Packet& last, uint32_t length) = 0;
    virtual Outcome write(uint32_t rkey, uint64_t address, Bytes bytes) = 0;
    // Executes an atomic, an atomic write or a flush. `before` gets an atomic's original value.
    virtual Outcome execute(const Packet& packet, uint64_t& before) = 0;
    // Sends `size` registered bytes under `header`. The host fills in the destination QP.
    virtual Outcome transmit(const Packet& header, uint32_t rkey = 0, uint64_t address = 0,
                             uint32_t size = 0) = 0;
  };

  Sequencer(Host& host, ibv_qp_type type, uint8_t mtu, uint32_t psn)
      : host_(host), type_(type), mtu_(mtu), expected_(psn) {}

  void receive(const Packet& packet);
  // Takes the place of receive(), for a reliable request that the host cannot look at yet.
  void put_off(const Packet& packet);

  [[nodiscard]] uint32_t expected_psn() const { return expected_; }
  // An ACK for all that has been executed.
  [[nodiscard]] Packet ack() const { return answer(Packet::Kind::kAck, expected_ - 1); }
  // An ACK that also covers the message that `last` is about to end.
  [[nodiscard]] Packet ack_for(const Packet& last) const {
    Packet next = answer(Packet::Kind::kAck, last.psn);
    next.msn = (next.msn + 1) & kMsnMask;
    return next;
  }
  // If the requester has asked for an ACK, returns how many packets that covers, and the caller
  // must send it. Otherwise 0.
  uint32_t take_delayed_ack() {
    return std::exchange(ack_due_, false) ? std::exchange(unacknowledged_, 0) : 0;
  }

 private:
  // A message of which some packets have been executed.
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
  // The PSN for a NAK. In a READ, that of the response packet that failed.
  uint32_t answering_ = 0;
  uint32_t msn_ = 0;
  std::optional<Message> message_;

  bool ack_due_ = false;
  uint32_t unacknowledged_ = 0;
  // After a NAK, the packets that were in flight behind it are ignored. This is how far ahead of
  // `expected_` the latest of them was.
  std::optional<int32_t> ignored_;
  // True if the expected packet was put off. A sequence NAK would then only hurry its retransmit.
  bool not_ready_ = false;
  uint32_t busy_tries_ = 0;  // How often in a row the expected packet has met kBusy.

  // The results of recent atomics and flushes, so that a duplicate gets the same answer and is not
  // executed again. Newest first, since PSNs wrap.
  std::array<Result, kMaxRdAtomic> results_;
};

}  // namespace hv::roce
