// Time-wait: what is kept of a destroyed QP, in case its peer has lost the last ACK.
#pragma once

#include <unordered_map>

#include "transport/roce/rx_lock.hpp"
#include "transport/roce/tx_batch.hpp"

namespace hv::roce {

// All that is needed to acknowledge a duplicate of a request that a QP executed before it ended.
struct LastAck {
  void answer(const Packet& packet, const RxBatch& batch, TxBatch& tx) const;

  Route route;
  Packet ack;
  os::Instant until;
};

// The LastAcks of destroyed QPs, with the sockets that they need. A change holds both the control
// mutex and the RX lock, so either is enough for reading. Closing a socket takes the RX lock, so a
// socket is released outside that lock.
class TimeWait {
 public:
  explicit TimeWait(RxLock& lock) : lock_(lock) {}

  // The caller of add() and expire() holds the control mutex, and not the RX lock.
  void add(uint32_t qpn, const LastAck& last, std::shared_ptr<UdpSocket> socket);
  // Forgets the QPs whose time is over, and returns when to call again.
  os::Instant expire(os::Instant now);
  // For when no thread receives any more.
  void clear() { by_qpn_.clear(); }

  // The caller of these two holds the RX lock.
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
