// Plays this process's adapter for the packets that reach one QP. Whichever thread has received
// them does so, one at a time.
#pragma once

#include "device/qp.hpp"
#include "transport/local/peer.hpp"
#include "transport/roce/outbox.hpp"
#include "transport/roce/owed_ack.hpp"
#include "transport/roce/responder.hpp"

namespace hv::roce {

class Target final : Responder::Host {
 public:
  Target(device::Qp& qp, const ibv_qp_attr& attr, transport::PostOffice& neighbours);
  ~Target() override;

  // Answers along `route`. False if the QP does not take such a packet now.
  bool receive(const Packet& packet, const Flow& flow, const Route& route, Outbox& outbox);
  Responder& responder() { return responder_; }

  // For link/receiving.hpp. No peer has the token 0.
  [[nodiscard]] queue::Token token() const { return home_->peer ? home_->peer->token() : 0; }
  void notify(device::Notice notice);

  OwedAck owed;

 private:
  // What one packet's handling has in hand.
  struct Turn {
    const Packet& packet;
    const Flow& flow;
    const Route& route;
    Outbox& outbox;
  };

  // The QP whose PD, receives and CQ a packet uses: ours, or on XRC an SRQ's inlet.
  struct Home {
    transport::Peer* peer;  // Null in this process.
    os::SegmentView segment;
    pid_t thread;
    device::Visit& visit;
    uint32_t qpn;
    Fault fault;  // Why the packet may not use it.
    device::Shared& shared = *segment.at<device::Shared>(0);
    device::QpRecord& record = shared.qps[device::index_of(qpn)];
  };

  // Runs `work` with home_ set; or not at all, while the SRQ's process has yet to greet us.
  template <class Work>
  void at_home(device::Visit& visit, uint32_t srqn, Work work);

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
  [[nodiscard]] queue::CqRing inbox() const { return {home_->segment, home_->record.load_cq()}; }
  [[nodiscard]] queue::ReceiveList receives() const {
    return {home_->segment, home_->record.receives};
  }
  Fault resolve(ibv_wr_opcode opcode, uint32_t rkey, uint64_t address, uint64_t length,
                mr::Extent& extent);
  void note_drop(const Packet& packet, const Fault& fault);
  // Has `make` change registered bytes, and passes on its errno.
  template <class Change>
  int change(const mr::Extent& extent, size_t length, Change make);
  device::Outcome scatter(uint32_t offset, Bytes bytes);
  device::Outcome finish_receive(const Packet& last, uint32_t length, const device::Nak& nak);

  device::Qp& qp_;
  device::Shared& own_;
  device::QpRecord& record_;
  transport::PostOffice& neighbours_;
  const uint32_t peer_qpn_;
  Responder responder_;
  Turn* turn_ = nullptr;
  Home* home_ = nullptr;
  uint32_t visit_record_ = 0;
  uint32_t inner_record_ = device::VisitTable::kInner;
  uint32_t last_key_ = 0;
  uint32_t holds_receive_ = 0;  // The number of the Home that it is of, or 0.
  queue::Receive receive_;
};

}  // namespace hv::roce
