// The way into the process for packets.
#pragma once

#include "transport/roce/deferred_work.hpp"
#include "transport/roce/time_wait.hpp"
#include "transport/roce/transport.hpp"

namespace hv::roce {

// Takes each packet to its QP, to the connection manager, or to the process that it is really for,
// and sends the ACKs that the packets ask for. `lock` guards it, and every caller holds that lock.
class Receiver final : TimerQueue::Entry {
 public:
  enum class Got { kNothing, kOther, kQpPackets };

  Receiver(verbs::Driver& driver, Shaper& shaper, uint32_t block, const Capture& capture,
           TimerQueue& timers, DeferredWork& deferred);

  void add(Transport& transport);
  void remove(Transport& transport);

  // Receives one system call's worth of packets. With `delay_acks`, ACKs for few packets wait for
  // flush_acks(), so that a reply may piggyback them.
  Got receive(UdpSocket& socket, bool delay_acks);
  void receive_bounces(UdpSocket& socket);
  // Receives packets that another process of this host has sent or forwarded in an IPC message.
  void receive_passed(const RxBatch& batch);

  // Takes in the delayed packets whose time has come, so that they need not wait for the timer.
  void receive_due() {
    if (!delayed_.empty() && delayed_.begin()->first <= os::Clock::now()) expire();
  }

  void flush_acks();
  // For a process that is about to end. Returns until when peers may still ask for a lost ACK.
  os::Instant flush_last_acks();

  // The RX lock. It comes after the control mutex and before a QP's send lock. No Transport is
  // destroyed while it is held.
  RxLock lock;
  TxBatch tx;
  TimeWait time_wait{lock};

 private:
  // A packet that waits for a link's delay or rate, for --fault, or for a resize.
  struct Delayed {
    Flow flow;
    uint32_t block;
    std::vector<std::byte> bytes;
  };

  void split(const RxBatch& batch, bool passed);
  [[nodiscard]] fabric::Crossing crossing_of(const Flow& flow) const;
  void apply_fate(const RxBatch& batch, const Packet& packet, Bytes bytes, bool passed,
                  const fabric::Crossing& crossing);
  void expire() override;
  void dispatch(const RxBatch& batch, const Packet& packet, Bytes bytes, bool passed);
  void deliver(const RxBatch& batch, const Packet& packet, Bytes bytes);
  // Keeps a copy of a packet until a time. False if there is no room, and the packet is lost.
  bool delay(const RxBatch& batch, Bytes bytes, os::Instant until);
  Got finish_batch(bool delay_acks);
  void defer(uint32_t block, const transport::IpcMessage& ipc, Bytes body);

  verbs::Driver& driver_;
  const uint32_t block_;
  const Capture& capture_;
  TimerQueue& timers_;
  DeferredWork& deferred_;
  shm::WireCounters& counters_;

  os::Mapping buffer_;
  std::unordered_map<uint32_t, Transport*> transports_;
  std::vector<Transport*> touched_;  // The QPs that have had a packet in the current batch.
  std::vector<Transport*> ack_due_;  // The QPs whose ACK is due.
  std::multimap<os::Instant, Delayed> delayed_;
  os::Instant released_;  // When the latest packet to leave `delayed_` was due.
};

}  // namespace hv::roce
