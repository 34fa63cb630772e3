// A process's RoCEv2 link. wire.cpp has its sockets and timers, and wire_receive.cpp its input.
//
// The background thread receives, unless the program is busy polling. Then the pollers receive for
// themselves, and the socket is taken out of epoll, so that a packet wakes nobody. A tick, which
// they keep postponing, notices when they stop, and sends the ACKs that they held back in hope of a
// reply.
#pragma once

#include <condition_variable>
#include <deque>
#include <unordered_map>

#include "transport/roce/transport.hpp"

namespace hv::roce {

class Wire final : public device::Poller {
 public:
  // Holds a TX batch, and flushes it at the end.
  class Lease {
   public:
    explicit Lease(Wire& wire);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    TxBatch& operator*() const { return *tx_; }
    TxBatch* operator->() const { return tx_; }

   private:
    TxBatch* tx_ = nullptr;
  };

  Wire(device::Device& device, transport::PostOffice& post, uint32_t block,
       const os::Settings& settings);
  ~Wire() override { ghosts_.clear(); }

  [[nodiscard]] transport::PostOffice& post_office() const { return post_; }

  // Under the control mutex, as is the release of the result. Says so if the port is taken.
  std::shared_ptr<UdpSocket> open(const os::Address& address);
  void send_mad(const device::Correspondent& receiver, const device::Mad& mad);
  // `trusted` is for a sender of our own user.
  void hear(uint32_t block, bool trusted, const transport::Letter& letter, Bytes body);

  // With no lock.
  void poll(bool awake) override;
  void expect_sleep() override;
  void send_acks();
  // Waits, briefly, until packets for this process come straight to it.
  void await_steering();
  // Sends the ACKs that are delayed. Returns until when peers may still ask for a lost one.
  os::Instant wind_down();

  // For transports.
  [[nodiscard]] bool pushes_directly() const { return pushes_directly_; }
  void add(Transport& transport);
  void remove(Transport& transport);
  void schedule(Transport& transport, os::Instant due);

 private:
  struct Opening {
    std::weak_ptr<UdpSocket> socket;
    std::optional<os::EventLoop::Watch> watch;
  };

  // What remains of a connection whose peer may have lost the last ACK.
  struct Ghost {
    Route route;
    std::shared_ptr<UdpSocket> socket;
    Packet ack;
    os::Instant until;
  };

  // What a receiving thread leaves for the background thread.
  struct Errand {
    transport::Letter letter;
    std::vector<std::byte> body;
    uint32_t block;  // To whom it goes: another process, or us.
  };

  // A packet that an observer holds up.
  struct Delayed {
    Flow flow;
    uint32_t block;
    std::vector<std::byte> bytes;
  };

  void close(UdpSocket* socket);
  void look_for_others(UdpSocket& socket);
  os::Instant release_delayed(os::Instant now);
  void drain_all();
  void heat();
  void wake_at(os::Instant when);
  void postpone_tick();
  void tick();
  os::Instant review_polling(os::Instant now);
  void end_polling();
  os::Instant expire_transports(os::Instant now);
  void run_errands();
  void forward(uint32_t block, const transport::Letter& letter, Bytes body);
  void run(uint32_t block, const transport::Letter& letter, Bytes body);

  // Under the receiving lock.
  bool receive(UdpSocket& socket, bool holds_acks);
  void take_bounces(UdpSocket& socket);
  void drain(UdpSocket& socket);
  void take(const RxBatch& batch, bool forwarded);
  void take(const RxBatch& batch, const Packet& packet, Bytes bytes, bool forwarded);
  void take_as_fated(const RxBatch& batch, const Packet& packet, Bytes bytes, bool forwarded);
  void settle(bool holds_acks);
  void flush_acks();
  void answer_duplicate(const Route& route, const Packet& ack, const Packet& packet,
                        const RxBatch& batch);
  void leave_errand(uint32_t block, const transport::Letter& letter, Bytes body);

  device::Device& device_;
  transport::PostOffice& post_;
  const uint32_t block_;
  const bool pushes_directly_;
  device::WireCounters& counters_;
  const Capture capture_;
  std::deque<TxBatch> tx_batches_;

  // Guarded by the control mutex.
  std::map<os::Address, Opening> openings_;
  std::condition_variable steered_;
  os::Instant no_polling_until_;
  unsigned quiet_ticks_ = 0;

  // Comes after the control mutex, and before a CQ's lock. Guards what follows.
  os::PolledLock receiving_;
  os::Mapping buffer_;
  TxBatch answers_;
  std::unordered_map<uint32_t, Transport*> transports_;
  std::unordered_map<uint32_t, Ghost> ghosts_;
  std::vector<Transport*> touched_;  // By the present batch.
  std::vector<Transport*> owing_;
  std::vector<Errand> errands_;
  std::multimap<os::Instant, Delayed> delayed_;
  UdpSocket* busiest_ = nullptr;               // The one that pollers look at.
  os::EventLoop::Watch* suspended_ = nullptr;  // Its watch, while they do so alone.
  bool lively_ = false;  // Packets have come since the tick was last postponed.
  uint32_t empty_polls_ = 0;
  os::Relaxed<bool> polled_alone_;
  os::Relaxed<bool> has_errands_;

  os::Relaxed<uint32_t> polls_;  // Since the last tick.
  os::Relaxed<bool> traffic_;    // Likewise.

  os::SpinLock timing_;  // Comes after a TX batch's. Guards what follows.
  std::vector<Transport*> timed_;
  std::vector<Transport*> expired_;
  os::Instant wake_at_ = os::kNever;
  os::Instant needed_at_ = os::kNever;  // For work other than transports' and watching pollers.
  os::EventLoop::Timer timer_;
};

}  // namespace hv::roce
