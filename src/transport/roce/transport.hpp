// One QP's end of the wire: its requests as packets, and its Target.
#pragma once

#include "transport/roce/requester.hpp"
#include "transport/roce/target.hpp"

namespace hv::roce {

class Wire;

// Made and destroyed under the control mutex, and no other lock.
class Transport final : public device::Path, Requester::Host {
 public:
  // `route` leads to a connected QP's peer. `sockets` stay open while the QP can receive.
  Transport(Wire& wire, device::Qp& qp, const ibv_qp_attr& attr, const Route& route,
            std::vector<std::shared_ptr<UdpSocket>> sockets);
  ~Transport() override;

  device::Outcome execute(const ibv_send_wr& wr, bool asleep) override;
  void push() override;
  [[nodiscard]] bool has_begun() const override { return requester_.has_begun(); }
  // Without `by_udp`, to a process of this host that cannot share memory with us.
  device::Outcome send_datagram(const ibv_send_wr& wr, bool by_udp);

  // For the wire, under its receiving lock.

  // False if the packet was not for this QP after all.
  bool receive(const Packet& packet, const RxBatch& batch, TxBatch& tx);
  // After a batch: makes known the ACK that is owed. Returns how many packets it covers.
  uint32_t publish_ack();
  // Adds it, unless a request has piggybacked it.
  void add_ack(TxBatch& tx);
  void ack_has_left() { target_.delayed_ack.clear(); }

  // For the wire, under the control mutex.
  void expire(os::Instant now);

  // The wire's.
  os::Instant due = os::kNever;
  bool timed = false;
  bool owing = false;
  os::Instant last_request;

  [[nodiscard]] const Route& route() const { return route_; }
  [[nodiscard]] uint32_t qpn() const { return qp_.number(); }
  // What a requester that has lost our last ACK needs, and for how long after its last request.
  [[nodiscard]] Packet last_ack();
  [[nodiscard]] os::Duration linger() const { return linger_; }
  [[nodiscard]] const std::vector<std::shared_ptr<UdpSocket>>& sockets() const { return sockets_; }

 private:
  const ibv_send_wr* request(uint32_t n) override { return qp_.unfinished(n); }
  void finish_oldest(const device::Outcome& outcome) override;
  void note_retry(const device::Outcome& why) override { qp_.note_retry(why); }
  device::Outcome transmit(const Packet& header, const ibv_send_wr& wr, uint32_t offset,
                           uint32_t size) override;
  device::Outcome place(const ibv_send_wr& wr, uint32_t offset, Bytes bytes) override;

  // Runs `step(now)` on the requester, and then lets it send. The caller holds the send lock.
  template <class Step>
  void drive(TxBatch& tx, Step step);
  device::Outcome send_unreliable(const ibv_send_wr& wr, const Route& route, Packet header);

  Wire& wire_;
  device::Qp& qp_;
  const Route route_;
  const uint32_t peer_qpn_;
  const std::vector<std::shared_ptr<UdpSocket>> sockets_;
  const os::Duration linger_;

  // Guarded by the send lock.
  Requester requester_;
  TxBatch* tx_ = nullptr;
  shm::HazardHint hint_{qp_.device().shared.hazards};

  Target target_;
};

}  // namespace hv::roce
