// What remains of connections whose peers may have lost the last ACK.
#pragma once

#include <unordered_map>

#include "transport/roce/rx_lock.hpp"
#include "transport/roce/tx_batch.hpp"

namespace hv::roce {

// All that it takes to acknowledge a duplicate for a QP that has ended since it executed it.
struct LastAck {
  void answer(const Packet& packet, const RxBatch& batch, TxBatch& tx) const;

  Route route;
  Packet ack;
  os::Instant until;
};

// It changes under both the control mutex and the RX lock. A socket must close without the latter.
class TimeWait {
 public:
  explicit TimeWait(RxLock& lock) : lock_(lock) {}

  // Under the control mutex alone.
  void add(uint32_t qpn, const LastAck& last, std::shared_ptr<UdpSocket> socket);
  // Returns when to call again.
  os::Instant expire(os::Instant now);
  // Once nothing receives any more.
  void clear() { by_qpn_.clear(); }

  // Under the RX lock.
  [[nodiscard]] const LastAck* find(uint32_t qpn) const;
  [[nodiscard]] os::Instant end() const { return end_; }

 private:
  struct Remains {
    LastAck last;
    std::shared_ptr<UdpSocket> socket;
  };

  RxLock& lock_;
  std::unordered_map<uint32_t, Remains> by_qpn_;
  os::Instant end_;
};

}  // namespace hv::roce
