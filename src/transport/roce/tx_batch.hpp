// Collects packets, so that many leave with one system call.
#pragma once

#include <deque>

#include "os/spin_lock.hpp"
#include "transport/ipc.hpp"
#include "transport/roce/capture.hpp"
#include "verbs/device.hpp"

namespace hv::roce {

// Between processes of one host, a letter stands for the IP and UDP headers.
transport::IpcMessage message_for(transport::IpcMessage::Kind kind, const Flow& flow,
                                  size_t segment = 0);
Flow flow_of(const transport::IpcMessage& ipc);

// The way to a peer.
struct Route {
  UdpSocket* socket = nullptr;  // Or else by letter, to the holder of the block.
  Flow flow;
  uint32_t block = 0;  // A batch goes whole to one socket, so it never has two.

  [[nodiscard]] bool leads_back(const RxBatch& batch) const {
    return socket ? batch.block == 0 && batch.flow.source == flow.destination &&
                        batch.flow.destination == flow.source
                  : batch.block == block;
  }
  bool operator==(const Route&) const = default;
};

class TxBatch {
 public:
  // Nothing leaves from a device whose port is down.
  TxBatch(transport::IpcSender& post, const Capture& capture, verbs::Devices& devices);

  // Returns where the payload goes. Without commit() the packet is forgotten.
  std::byte* begin(const Route& route, const Packet& header, size_t payload);
  void commit();
  void add(const Route& route, const Packet& header) { begin(route, header, 0), commit(); }
  // The ACK leaves with the next batch if that costs no system call, and otherwise before it.
  void piggyback(const Route& route, const Packet& ack) { ack_.emplace(route, ack); }
  void flush();
  // Whether a send has failed since the last flush().
  [[nodiscard]] bool has_lost() const { return lost_; }

 private:
  [[nodiscard]] bool has_room(const Route& route, size_t size) const;
  void send();
  void transmit(const Route& route, Bytes bytes, size_t segment);

  transport::IpcSender& post_;
  const Capture& capture_;
  verbs::Devices& devices_;
  os::Mapping buffer_;
  std::byte* const start_;
  Route route_;
  std::optional<std::pair<Route, Packet>> ack_;
  size_t size_ = 0;
  size_t segment_ = 0;
  size_t pending_ = 0;
  uint16_t count_ = 0;
  bool lost_ = false;
};

// The TX batches of the threads that post.
class TxPool {
  struct Slot {
    Slot(transport::IpcSender& post, const Capture& capture, verbs::Devices& devices)
        : batch(post, capture, devices) {}

    TxBatch batch;
    os::SpinLock lock;  // Comes after a QP's send lock.
  };

 public:
  // Holds a batch, and flushes it at the end.
  class Lease {
   public:
    explicit Lease(TxPool& pool);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    TxBatch& operator*() const { return slot_->batch; }
    TxBatch* operator->() const { return &slot_->batch; }

   private:
    Slot* slot_ = nullptr;
  };

  TxPool(transport::IpcSender& post, const Capture& capture, verbs::Devices& devices);

 private:
  std::deque<Slot> slots_;
};

}  // namespace hv::roce
