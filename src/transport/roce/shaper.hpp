// The way out of the process for packets. It applies the settings of `hostverbs link` that this
// process's run holds; the Receiver does the same for the way in.
#pragma once

#include <map>

#include "transport/roce/capture.hpp"
#include "transport/roce/route.hpp"
#include "transport/roce/timer_queue.hpp"
#include "verbs/driver.hpp"

namespace hv::roce {

// When two processes of a host use the same device, both may know its settings. The sender then
// applies them, and says so with this value of the ECN bits, which the ICRC does not cover.
struct ShapedMark {
  static constexpr uint8_t kEcnBits = 3;
  static constexpr uint8_t kValue = 1;

  static bool is_in(uint8_t traffic_class) { return (traffic_class & kEcnBits) == kValue; }
  static uint8_t added_to(uint8_t traffic_class) {
    return static_cast<uint8_t>((traffic_class & ~kEcnBits) | kValue);
  }
  static uint8_t removed_from(uint8_t traffic_class) {
    return is_in(traffic_class) ? static_cast<uint8_t>(traffic_class & ~kEcnBits) : traffic_class;
  }
  // True if the source and the destination are addresses of one device.
  static bool applies_to(const Flow& flow, verbs::Driver& driver);
};

// Sends packets, drops them, or holds them until their time. Thread-safe: `lock_` guards the held
// packets, and comes after a TX batch's lock.
class Shaper final : TimerQueue::Entry {
 public:
  Shaper(verbs::Driver& driver, transport::IpcSender& post, const Capture& capture,
         TimerQueue& timers)
      : driver_(driver),
        page_(*driver.links.page()),
        post_(post),
        capture_(capture),
        timers_(timers) {}

  // Draws whether the next packet of a flow is lost by chance.
  [[nodiscard]] bool loses_packet(const Flow& flow) const {
    return page_.is_impaired() &&
           driver_.links.outbound(flow.source, flow.destination).loses_packet();
  }
  // Takes sealed packets of `segment` bytes each. False if a socket has refused them.
  bool send(const Route& route, Bytes bytes, size_t segment);
  // UC and UD have no cwnd, so under a rate their senders wait until this time, if there is one.
  [[nodiscard]] std::optional<os::Instant> pause_for(const Flow& flow) const;

  // The caller of the rest holds the RX lock, which keeps sockets open and packets in order.
  void send_due();
  // Sends a socket's held packets ahead of their time, since the socket is about to close.
  void flush(const UdpSocket& socket);
  // For a process that is ending, perhaps in a signal handler: sends all held packets, and holds
  // none of those that `last_sends()` adds. It neither waits nor uses the heap.
  template <class Send>
  void flush_all(Send last_sends) {
    if (const std::unique_lock held(lock_, std::try_to_lock); held) {
      for (auto& [due, batch] : held_) release(batch);
    }
    ending_ = true;
    last_sends();
    ending_ = false;
  }

 private:
  struct HeldBatch {
    Route route;
    std::vector<std::byte> bytes;
    size_t segment;
    bool released = false;
  };
  using HeldBatches = std::multimap<os::Instant, HeldBatch>;

  void expire() override;
  os::Instant next_due();
  bool send_impaired(Route route, Bytes bytes, size_t segment);
  void hold(const Route& route, Bytes bytes, size_t segment, const fabric::Crossing& crossing);
  HeldBatches::node_type take_due(os::Instant now);
  void release(HeldBatch& batch);
  bool transmit(const Route& route, Bytes bytes, size_t segment);

  verbs::Driver& driver_;
  const fabric::Page& page_;
  transport::IpcSender& post_;
  const Capture& capture_;
  TimerQueue& timers_;
  os::Relaxed<bool> ending_;

  os::SpinLock lock_;
  HeldBatches held_;
  os::Relaxed<size_t> held_bytes_;  // Written under the lock.
};

}  // namespace hv::roce
