// Takes the packets that reach one QP to the responder, and its answers to the wire. Whichever
// thread has received them does so, one at a time.
#pragma once

#include "transport/responder.hpp"
#include "transport/roce/delayed_ack.hpp"
#include "transport/roce/sequencer.hpp"
#include "transport/roce/tx_batch.hpp"
#include "verbs/qp.hpp"

namespace hv::roce {

class PacketResponder final : Sequencer::Host, transport::Responder::Witness {
 public:
  PacketResponder(verbs::Qp& qp, const ibv_qp_attr& attr, transport::IpcSender& ipc);
  ~PacketResponder() override;

  enum class Reception {
    kTaken,
    kForeign,   // The QP does not take such a packet now.
    kTooEarly,  // Its CQ or SRQ is being resized. Give it again in kResizePause, before any other.
  };
  static constexpr os::Duration kResizePause = std::chrono::microseconds(250);

  // Answers along `route`.
  Reception receive(const Packet& packet, const Flow& flow, const Route& route, TxBatch& tx);
  Sequencer& sequencer() { return sequencer_; }

  DelayedAck delayed_ack;

 private:
  // What one packet's handling has in hand.
  struct Turn {
    const Packet& packet;
    const Flow& flow;
    const Route& route;
    TxBatch& tx;
    transport::ResponderState& state;
    transport::Responder& responder;
    Reception reception = Reception::kTaken;
  };

  // Runs `step(responder)` for the packet with this PSN, which comes again if that gives kBusy.
  template <class Step>
  Outcome resumable(uint32_t psn, Step step);
  void refused(const Fault& fault) override;
  Outcome admit_srq();

  Outcome admit(const Packet& first) override;
  Outcome reject(const transport::Nak& nak) override;
  Outcome take_receive() override;
  Outcome fill_receive(uint32_t offset, Bytes bytes) override;
  Outcome complete(const Packet& last, uint32_t length) override;
  Outcome write(uint32_t rkey, uint64_t address, Bytes bytes) override;
  Outcome execute(const Packet& packet, uint64_t& before) override;
  Outcome transmit(const Packet& header, uint32_t rkey, uint64_t address, uint32_t size) override;

  [[nodiscard]] transport::Request request_of(const Packet& packet) const;
  void note_drop(const Packet& packet, const Fault& fault);

  verbs::Qp& qp_;
  shm::SegmentHeader& own_;
  shm::QpRecord& record_;
  transport::IpcSender& ipc_;
  const uint32_t peer_qpn_;
  Sequencer sequencer_;
  Turn* turn_ = nullptr;
  shm::HazardHint hint_{own_.hazards};
  std::optional<shm::HazardHint> inner_hint_;  // For XRC.
  uint32_t last_key_ = 0;
  uint32_t last_psn_ = 0;
  uint32_t resize_pauses_ = 0;  // In a row.
  transport::ResponderState state_;
};

}  // namespace hv::roce
