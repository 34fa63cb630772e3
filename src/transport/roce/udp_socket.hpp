// UDP port 4791 at one address of the host.
#pragma once

#include "transport/roce/icrc.hpp"
#include "transport/roce/steering.hpp"

namespace hv::roce {

// The packets of one GRO datagram or IPC message. All but the last have `segment` bytes.
struct RxBatch {
  Flow flow;
  Bytes bytes;
  size_t segment = 0;
  uint32_t block = 0;  // The sender's block if the packets came in an IPC message, and otherwise 0.
};

// Any thread may send. The RX lock serializes receiving.
class UdpSocket {
 public:
  // Refuses with EADDRINUSE if another program, or another user, has the port.
  explicit UdpSocket(const os::InterfaceAddress& address);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const os::Address& address() const { return address_.address; }
  [[nodiscard]] bool segments() const { return segments_; }

  // Sends packets of `segment` bytes each. False if the kernel has refused them.
  bool send(const os::Address& destination, uint8_t traffic_class, Bytes bytes, size_t segment);

  enum class Received { kNothing, kBatch, kErrors };
  Received receive(std::span<std::byte> buffer, RxBatch& batch);
  // After kErrors: takes one ICMP error. `batch` gets the start of our packet if its destination's
  // port was closed, and is otherwise empty. False if there are no more errors.
  bool receive_bounce(std::span<std::byte> buffer, RxBatch& batch);

  // Guarded by the control mutex.
  Steering steering;

 private:
  bool open(bool first);

  os::InterfaceAddress address_;
  os::Fd socket_;
  os::Relaxed<bool> segments_{true};
  os::Relaxed<bool> errors_wait_;
};

}  // namespace hv::roce
