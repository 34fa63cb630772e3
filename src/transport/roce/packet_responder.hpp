// The responder side of a QP on the wire.
#pragma once

#include "transport/responder.hpp"
#include "transport/roce/delayed_ack.hpp"
#include "transport/roce/sequencer.hpp"
#include "transport/roce/tx_batch.hpp"
#include "verbs/qp.hpp"

namespace hv::roce {

// Binds a Sequencer to transport::Responder, which executes the requests, and to the TX batch that
// takes the answers. The RX lock guards it.
class PacketResponder final : Sequencer::Host, transport::Responder::Witness {
 public:
  PacketResponder(verbs::Qp& qp, const ibv_qp_attr& attr, transport::IpcSender& ipc);
  ~PacketResponder() override;

  enum class Reception {
    kTaken,
    kForeign,  // The QP does not accept such a packet in its present state.
    // The QP's CQ or SRQ is being resized. Pass the packet again after kResizePause, before any
    // later request.
    kTooEarly,
  };
  static constexpr os::Duration kResizePause = std::chrono::microseconds(250);

  // Executes a request packet, and adds any answer to `tx`, for `route`.
  Reception receive(const Packet& packet, const Flow& flow, const Route& route, TxBatch& tx);
  Sequencer& sequencer() { return sequencer_; }

  DelayedAck delayed_ack;

 private:
  // The state of one call of receive(), for the Sequencer's callbacks.
  struct Turn {
    const Packet& packet;
    const Flow& flow;
    const Route& route;
    TxBatch& tx;
    transport::ResponderState& state;
    transport::Responder& responder;
    Reception reception = Reception::kTaken;
  };

  // Runs `step(responder)` for the packet with this PSN. After kBusy the packet is retransmitted,
  // and the step goes on where it stopped.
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
  std::optional<shm::HazardHint> inner_hint_;  // For the SRQ that an XRC request names.
  uint32_t last_key_ = 0;
  uint32_t last_psn_ = 0;
  uint32_t resize_pauses_ = 0;  // How often in a row a packet has waited for a resize.
  transport::ResponderState state_;
};

}  // namespace hv::roce
