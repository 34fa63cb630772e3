// UDP port 4791 at one address of the host.
#pragma once

#include "transport/roce/icrc.hpp"
#include "transport/roce/steering.hpp"

namespace hv::roce {

// Packets that came as one. All but the last have the same size.
struct RxBatch {
  Flow flow;
  Bytes bytes;
  size_t segment = 0;
  uint32_t block = 0;  // The sender's, if they did not come by UDP.
};

class UdpSocket {
 public:
  // Refuses with EADDRINUSE if another program, or another user, has the port.
  explicit UdpSocket(const os::InterfaceAddress& address);

  [[nodiscard]] int fd() const { return socket_.get(); }
  [[nodiscard]] const os::Address& address() const { return address_.address; }
  [[nodiscard]] bool segments() const { return segments_; }

  // False if the packets were lost at once.
  bool send(const os::Address& destination, uint8_t traffic_class, Bytes bytes, size_t segment);

  enum class Received { kNothing, kBatch, kErrors };
  Received receive(std::span<std::byte> buffer, RxBatch& batch);
  // After kErrors: the start of a packet whose destination has no such port. False at the end.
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
