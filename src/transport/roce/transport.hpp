// One QP's end of the wire: its requests as packets, and its PacketResponder.
#pragma once

#include "transport/roce/packet_responder.hpp"
#include "transport/roce/requester.hpp"
#include "transport/roce/time_wait.hpp"
#include "transport/roce/timer_queue.hpp"

namespace hv::roce {

class Wire;

// Made and destroyed under the control mutex, and no other lock.
class Transport final : public verbs::Path, Requester::Host, TimerQueue::Entry {
 public:
  // `route` leads to a connected QP's peer. `sockets` stay open while the QP can receive.
  Transport(Wire& wire, verbs::Qp& qp, const ibv_qp_attr& attr, const Route& route,
            std::vector<std::shared_ptr<UdpSocket>> sockets);
  ~Transport() override;

  Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  void push() override;
  [[nodiscard]] bool has_begun() const override { return requester_.has_begun(); }
  // Without `by_udp`, to a process of this host that cannot share memory with us.
  Outcome send_datagram(const ibv_send_wr& wr, bool by_udp);

  [[nodiscard]] uint32_t qpn() const { return qp_.number(); }

  // For the Receiver, under the RX lock. What these send goes in its TX batch.

  PacketResponder::Reception receive(const Packet& packet, const RxBatch& batch);
  // After a batch: makes known the ACK that is owed. Returns how many packets it covers.
  uint32_t publish_ack();
  // Adds it, unless a request has piggybacked it.
  void add_ack();
  void ack_has_left() { responder_.delayed_ack.clear(); }
  [[nodiscard]] LastAck last_ack();
  // Gives the room that this QP has made in the cwnd to those that wait for it.
  void run_waiting_qps() { congestion_->run_queue(); }

  // Whether it is in the Receiver's lists of these names.
  bool touched = false;
  bool owing = false;
  // When the Receiver gives it the requests that it holds for it.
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
  // The same for a holder of the RX lock.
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
  bool transmitted_ = false;  // In the latest drive().
  shm::HazardHint hint_{qp_.driver().shared.hazards};

  // Guarded by the RX lock.
  PacketResponder responder_;
  os::Instant lingers_until_;
};

}  // namespace hv::roce
