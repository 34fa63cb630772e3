// One QP's path on the wire.
#pragma once

#include "transport/roce/packet_responder.hpp"
#include "transport/roce/requester.hpp"
#include "transport/roce/time_wait.hpp"
#include "transport/roce/timer_queue.hpp"

namespace hv::roce {

class Wire;

// Binds a Requester to the QP's send queue, and owns the QP's PacketResponder. The send lock guards
// the sending side, and the RX lock the receiving side. Make and destroy it under the control
// mutex, and no other lock.
class Transport final : public verbs::Path, Requester::Host, TimerQueue::Entry {
 public:
  // `route` leads to a connected QP's peer. `sockets` stay open while the QP can receive.
  Transport(Wire& wire, verbs::Qp& qp, const ibv_qp_attr& attr, const Route& route,
            std::vector<std::shared_ptr<UdpSocket>> sockets);
  ~Transport() override;

  Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  void push() override;
  [[nodiscard]] bool has_begun() const override { return requester_.has_begun(); }
  // Sends a UD WR. Without `by_udp`, it goes in an IPC message to a process of this host that
  // shares no memory with us.
  Outcome send_datagram(const ibv_send_wr& wr, bool by_udp);

  [[nodiscard]] uint32_t qpn() const { return qp_.number(); }

  // The Receiver calls these, under the RX lock. What they send goes into the Receiver's TX batch.

  PacketResponder::Reception receive(const Packet& packet, const RxBatch& batch);
  // After a batch of packets: offers the ACK that is owed to posting threads, which may piggyback
  // it. Returns how many packets the ACK covers.
  uint32_t publish_ack();
  // Adds that ACK to the TX batch, unless a request has piggybacked it.
  void add_ack();
  void ack_has_left() { responder_.delayed_ack.clear(); }
  [[nodiscard]] LastAck last_ack();
  // Gives the room that this QP has made in the cwnd to the QPs that wait for it.
  void run_waiting_qps() { congestion_->run_queue(); }

  // True while the QP is in the Receiver's `touched_` and `ack_due_` lists. The RX lock guards
  // these three.
  bool touched = false;
  bool has_ack_due = false;
  // During a resize: when the Receiver passes on the QP's delayed requests.
  os::Instant held_until;

 private:
  void take_turn() override;
  void expire() override;
  const ibv_send_wr* request(uint32_t n) override { return qp_.sq.unfinished(n); }
  void finish_oldest(const Outcome& outcome) override;
  void note_retry(const Outcome& why) override { qp_.sq.note_retry(why); }
  Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                   uint32_t size) override;
  Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) override;

  // Runs `step(now)` on the requester, and then lets it send. The caller holds the send lock.
  template <class Step>
  void drive(TxBatch& tx, Step step);
  // Takes the send lock and calls drive(), for a holder of the RX lock.
  template <class Step>
  void lock_and_drive(Step step);
  [[nodiscard]] bool sends() const;
  [[nodiscard]] std::optional<Fault> explain_silence() const;
  Outcome send_unreliable(const ibv_send_wr& wr, const Route& route, Packet header);

  Wire& wire_;
  verbs::Qp& qp_;
  const Route route_;
  const uint32_t peer_qpn_;
  const std::vector<std::shared_ptr<UdpSocket>> sockets_;
  const std::shared_ptr<Congestion> congestion_;
  const os::Duration linger_;  // How long after a request its sender may still ask for the ACK.

  // Guarded by the send lock.
  Requester requester_;
  TxBatch* tx_ = nullptr;
  bool transmitted_ = false;  // The latest drive() has sent a packet.
  shm::HazardHint hint_{qp_.driver().shared.hazards};

  // Guarded by the RX lock.
  PacketResponder responder_;
  os::Instant lingers_until_;
};

}  // namespace hv::roce
