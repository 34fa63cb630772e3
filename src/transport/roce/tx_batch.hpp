// Collects packets, so that many leave with one system call.
#pragma once

#include "os/spin_lock.hpp"
#include "transport/letter.hpp"
#include "transport/roce/capture.hpp"

namespace hv::roce {

// The way to a peer.
struct Route {
  UdpSocket* socket = nullptr;  // Or else by letter, to the holder of the block.
  Flow flow;
  uint32_t block = 0;  // A batch goes whole to one socket, so it never has two.
  uint8_t traffic_class = 0;

  [[nodiscard]] bool leads_back(const RxBatch& batch) const {
    return socket ? batch.block == 0 && batch.flow.source == flow.destination &&
                        batch.flow.destination == flow.source
                  : batch.block == block;
  }
  bool operator==(const Route&) const = default;
};

class TxBatch {
 public:
  // Nothing leaves while the port is `down`.
  TxBatch(transport::PostOffice& post, const Capture& capture, const os::Relaxed<bool>& down);

  // Returns where the payload goes. Without commit() the packet is forgotten.
  std::byte* begin(const Route& route, const Packet& header, size_t payload);
  void commit();
  void add(const Route& route, const Packet& header) { begin(route, header, 0), commit(); }
  // The ACK leaves with the next batch if that costs no system call, and otherwise before it.
  void piggyback(const Route& route, const Packet& ack) { ack_.emplace(route, ack); }
  // False if anything has been lost at once since the last call.
  bool flush();
  [[nodiscard]] bool has_lost() const { return lost_; }

  os::SpinLock lock;  // Held by a Wire::Lease. Comes after a CQ's.

 private:
  [[nodiscard]] bool has_room(const Route& route, size_t size) const;
  void send();
  void transmit(const Route& route, Bytes bytes, size_t segment);

  transport::PostOffice& post_;
  const Capture& capture_;
  const os::Relaxed<bool>& down_;
  os::Mapping buffer_;
  Route route_;
  std::optional<std::pair<Route, Packet>> ack_;
  size_t size_ = 0;
  size_t segment_ = 0;
  size_t pending_ = 0;
  uint16_t count_ = 0;
  bool lost_ = false;
};

}  // namespace hv::roce
