// Plays this process's adapter for the packets that reach one QP. Whichever thread has received
// them does so, one at a time.
#pragma once

#include "device/qp.hpp"
#include "link/roce/outbox.hpp"
#include "link/roce/owed_ack.hpp"
#include "link/roce/responder.hpp"

namespace hv::roce {

class Target final : Responder::Host {
 public:
  Target(device::Qp& qp, const ibv_qp_attr& attr);

  // Answers along `route`. False if the QP does not take such a packet now.
  bool receive(const Packet& packet, const Flow& flow, const Route& route, Outbox& outbox);
  Responder& responder() { return responder_; }

  // For link/receiving.hpp. No peer has this token.
  [[nodiscard]] static queue::Token token() { return 0; }
  void notify(device::Notice notice);

  OwedAck owed;

 private:
  // What one packet's handling has in hand.
  struct Turn {
    const Packet& packet;
    const Flow& flow;
    const Route& route;
    Outbox& outbox;
    device::Visit& visit;
  };

  device::Outcome admit(const Packet& first) override;
  device::Outcome reject(const device::Nak& nak) override;
  device::Outcome take_receive() override;
  device::Outcome fill_receive(uint32_t offset, Bytes bytes) override;
  device::Outcome complete(const Packet& last, uint32_t length) override;
  device::Outcome write(uint32_t rkey, uint64_t address, Bytes bytes) override;
  device::Outcome execute(const Packet& packet, uint64_t& before) override;
  device::Outcome transmit(const Packet& header, uint32_t rkey, uint64_t address,
                           uint32_t size) override;

  [[nodiscard]] device::Request request_of(const Packet& packet) const;
  [[nodiscard]] queue::Inbox inbox() const { return {segment_, record_.load_inbox()}; }
  Fault resolve(ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, uint64_t length,
                memory::Extent& extent);
  void note_drop(const Packet& packet, const Fault& fault);
  // Has `make` change registered bytes, and passes on its errno.
  template <class Change>
  int change(const memory::Extent& extent, size_t length, Change make);
  device::Outcome scatter(uint32_t offset, Bytes bytes);
  device::Outcome finish_receive(const Packet& last, uint32_t length, const device::Nak& nak);

  device::Qp& qp_;
  device::Shared& own_;
  device::QpRecord& record_;
  os::SegmentView segment_;
  const uint32_t peer_qpn_;
  Responder responder_;
  Turn* turn_ = nullptr;
  uint32_t visit_record_ = 0;
  uint32_t last_key_ = 0;
  bool holds_receive_ = false;
  queue::Receive receive_;
};

}  // namespace hv::roce
